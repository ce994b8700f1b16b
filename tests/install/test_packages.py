"""What pip builds from the checkout, and how that works with only the dependencies that it declares."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata

import pytest

from tests.install.environments import environment
from tests.support.shell import CHECKOUT, Shell

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def call(*words, cwd=None):
    subprocess.run(words, cwd=cwd, check=True)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the checkout's files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("clone") / "mqrl"
    made = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs", "secrets")
    shutil.copytree(CHECKOUT, folder, ignore=made)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "--message", "Copy"]):
        call("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def package(clone):
    """Each file of the package, by its path in a wheel."""
    files = (path for path in (clone / "mqrl").rglob("*") if path.is_file())
    return {path.relative_to(clone).as_posix(): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def dist(clone, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone, cwd=folder)
    return folder


def from_git(clone, folder, fragment=""):
    call(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, f"git+{clone.as_uri()}{fragment}")
    return next(folder.glob("*.whl"))


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def install(wheel, shell, folder):
    """Leaves the shell with that environment's programs alone on its PATH, and so with no Redis server."""
    with zipfile.ZipFile(wheel) as archive:
        (info,) = (path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info"))
        environment(folder, metadata.PathDistribution(info).requires)
    call(*PIP, "--python", folder / "bin/python", "install", *OFFLINE, "--ignore-installed", wheel)
    shell.env |= {"PATH": str(folder / "bin"), "PYTHONPATH": ""}
    name, version, *_ = wheel.name.split("-")
    assert shell.spawn("mqrl", "--version").ends().out == f"{name.replace('_', '-')} {version}\n"


def test_the_sdist_and_the_wheel_hold_the_package_and_nothing_else(dist, package):
    assert contents(next(dist.glob("*.whl"))) == package
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    beside = {name.partition("/")[0] for name in names - package.keys()}
    assert beside == {"PKG-INFO", "README.md", "mqrl.egg-info", "pyproject.toml", "setup.cfg"}


def test_the_git_url_gives_the_same_package(clone, package, tmp_path):
    assert contents(from_git(clone, tmp_path)) == package


def test_the_wheel_alone_trains_scores_plots_and_exports(dist, tmp_path):
    with Shell(tmp_path) as shell:
        install(next(dist.glob("*.whl")), shell, tmp_path / "venv")
        train = shell.spawn("mqrl", "train", "CartPole-v1", "--target-return", 100, "--steps", 1e6, "--json")
        assert train.ends().json["reached"] is True
        assert "fakeredis" in train.err
        assert shell.spawn("mqrl", "eval", "--json").ends().json["mean"] > 50
        for command, file in (("plot", "curves.png"), ("export", "policy.onnx")):
            shell.spawn("mqrl", command, file).ends()
            assert (shell.folder / file).stat().st_size


def test_the_light_install_from_the_git_url_is_the_same_package_without_torch(clone, package, tmp_path):
    wheel = from_git(clone, tmp_path, "#subdirectory=light")
    assert contents(wheel) == package
    with Shell(tmp_path) as shell:
        install(wheel, shell, tmp_path / "venv")
        shell.spawn("mqrl", "init", "CartPole-v1").ends()
        assert "Use the full install" in shell.spawn("mqrl", "learner").ends(2).err
        assert '"./light[atari]"' in shell.spawn("mqrl", "init", "ALE/Pong-v5").ends(2).err
        for command in ("check", "collector"):
            alone = shell.spawn("mqrl", command).ends(1)
            assert "--redis" in alone.out + alone.err
            assert "Traceback" not in alone.out + alone.err
