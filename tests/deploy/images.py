"""Stand-ins for images: this machine's own files, with the Dockerfile's steps run on top by bubblewrap."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import pytest

from tests.support.servers import find_program

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"

# The program in each public image, and whether it is the entrypoint.
_PUBLIC = {
    "valkey/valkey": ("valkey-server", False),
    "chrislusf/seaweedfs": ("weed", True),
    "prom/prometheus": ("prometheus", True),
}


@dataclass
class Image:
    env: dict
    mounts: dict = field(default_factory=dict)  # the path inside -> the path here, and whether it is writable
    entrypoint: list = field(default_factory=list)
    command: list = field(default_factory=list)
    folder: str = "/"
    user: str = "999:999"


def public_image(reference):
    name, is_entrypoint = _PUBLIC[reference.partition(":")[0]]
    program = Path(find_program(name)).resolve()
    env = {"PATH": f"{program.parent}:{os.defpath}"}
    return Image(env, {str(program.parents[1]): (program.parents[1], False)}, [name] * is_entrypoint)


def sandbox(mounts, folder, *options):
    """A command's first words, after which it sees only a read-only machine and these mounts."""
    hidden = {"/dev", "/proc", "/tmp", *mounts}
    words = [find_program("bwrap"), "--die-with-parent", "--unshare-pid", "--dev", "/dev", "--proc", "/proc"]
    for top in Path("/").iterdir():
        if (
            top.is_dir()
            and str(top) not in hidden
            and not any(m.startswith(f"{top}/") and not Path(m).exists() for m in mounts)
        ):
            words += ["--ro-bind", top, top]
    python = {prefix: (prefix, False) for prefix in (sys.prefix, sys.base_prefix)}
    for inside, (here, writable) in sorted((python | mounts).items()):
        words += ["--bind" if writable else "--ro-bind", here, inside]
    return [str(word) for word in (*words, "--dir", folder, "--remount-ro", "/", "--chdir", folder, *options)]


def require_sandbox():
    trial = subprocess.run([*sandbox({}, "/", "--unshare-user"), "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"bubblewrap cannot make its namespaces here: {trial.stderr.strip()}")


def build(target, root, *, borrow_packages=False):
    """With `borrow_packages`, pip finds the tests' own installed, which spares it several GB of CUDA."""
    folders = {f"/{name}": root / name for name in ("app", "src", "tmp")}
    for folder in folders.values():
        folder.mkdir(parents=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folders["/app"]}))
    image, arguments = Image({"PATH": f"{sys.base_prefix}/bin:{os.defpath}"}, user="0:0"), {}
    for verb, rest in steps(target):
        if verb in ("ENV", "ARG"):
            pairs = (Template(word).substitute(image.env).split("=", 1) for word in shlex.split(rest))
            (image.env if verb == "ENV" else arguments).update(dict(pairs))
        elif verb == "COPY":
            *sources, into = rest.split()
            for source in sources:
                _copy(source, folders[image.folder] / into)
        elif verb == "RUN" and rest.startswith("apt-get"):
            continue  # this machine's own system stands in for the image's
        elif verb == "RUN":
            # pip's settings here say where packages come from.
            env = {**os.environ, **arguments, **image.env, "HOME": str(Path.home()), "PYTHONPATH": ""}
            words = sandbox({inside: (here, True) for inside, here in folders.items()}, image.folder)
            step = subprocess.run([*words, "sh", "-c", rest], env=env, capture_output=True, text=True)
            assert step.returncode == 0, f"RUN {rest}\n{step.stdout[-2000:]}{step.stderr[-2000:]}"
            if borrow_packages:  # only once the environment is made, or it would get no pip of its own
                (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        else:
            name = {"WORKDIR": "folder", "USER": "user", "ENTRYPOINT": "entrypoint", "CMD": "command"}[verb]
            setattr(image, name, json.loads(rest) if rest.startswith("[") else rest)
    image.mounts = {"/app": (folders["/app"], False)}
    return image


def steps(target):
    """Each instruction that makes that image, as its verb and the rest of its line."""
    stages = {}
    for line in (DEPLOY / "Dockerfile").read_text().splitlines():
        verb, _, rest = line.partition(" ")
        if verb == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = list(stages.get(parent, []))
        elif verb not in ("", "#"):
            stage.append((verb, rest))
    return stages[target]


def _copy(source, into):
    assert f"!{source}" in (DEPLOY / "Dockerfile.dockerignore").read_text().split(), "it is ignored"
    if (ROOT / source).is_dir():
        shutil.copytree(ROOT / source, into, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        into.mkdir(exist_ok=True)
        shutil.copy(ROOT / source, into)
