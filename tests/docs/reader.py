"""Follows a page as a reader would: its blocks in order, in one shell, in a folder like a new checkout."""

import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from tests.docs.pages import ROOT, Block, blocks
from tests.gateway.simulator import libzmq
from tests.learner.ranks.isolated import isolated
from tests.support.servers import HOST, Minio, RedisServer, free_port
from tests.support.shell import Shell

PATIENCE_S = 300
OF_THE_CHECKOUT = (
    "Makefile", "Procfile", "constraints.txt", "deploy", "examples", "pyproject.toml", "scripts", "workers",
)  # fmt: skip

# Pages name these, and get servers and ports of the test's own in their place.
REDIS, S3, BUCKET = "redis://:PASSWORD@redis.example:6379", "http://s3.example:9000", "bucket"
PORTS = ("5555", "9100")

# What a page starts with & must end well too, and bash's own `wait` would not say.
_START = """set -eo pipefail
started=() newest=
trap '[ "$!" = "$newest" ] || { newest=$!; started+=($!); }' DEBUG
wait() { for job in "${started[@]}"; do builtin wait "$job"; done; started=(); }
"""
_END = 'echo "--- what ran in the background"\nwait\n'


def follow(page: Path, root: Path) -> None:
    """Raises AssertionError, with the block's place and the output, unless every command succeeds."""
    steps = [block for block in blocks(page) if block.to_run]
    with ExitStack() as servers, Shell(root) as shell:
        _furnish(shell)
        script = _START + "".join(_step(block) for block in steps) + _END
        script = _with_stand_ins(script, shell, root, servers)
        if "-lzmq" in script:
            script = f'cc() {{ command cc "$@" {shlex.join(libzmq())}; }}\n{script}'
        (file := root / "page.sh").write_text(f"exec 2>&1\n{script}")
        reader = shell.spawn(*(isolated("bash", file) if "torchrun" in script else ("bash", file)))
        status = reader.process.wait(PATIENCE_S)
        last = re.split(r"^--- ", reader.out, flags=re.MULTILINE)[-1]
        assert status == 0, f"Exit status {status} in {last}"


def _furnish(shell: Shell) -> None:
    """Copies, so that no page can write to the checkout; and a .venv that `make setup` takes for ready."""
    for name in OF_THE_CHECKOUT:
        if (ROOT / name).is_dir():
            private = shutil.ignore_patterns("secrets", ".env", "__pycache__")
            shutil.copytree(ROOT / name, shell.folder / name, ignore=private)
        else:
            shutil.copy2(ROOT / name, shell.folder)
    (venv := shell.folder / ".venv").mkdir()
    for name in ("bin", "lib", "pyvenv.cfg"):
        (venv / name).symlink_to(Path(sys.prefix, name))
    (venv / ".ready").touch()
    paths = [Path(__file__).with_name("brief"), ROOT]
    # MAKEFLAGS would hand the ARGS of a `make test` down to a page's own make.
    shell.env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "MAKEFLAGS": "", "ARGS": ""}


def _step(block: Block) -> str:
    name = block.file or re.sub(r"\W", "_", block.place) + {"python": ".py"}.get(block.language, ".toml")
    save = f"cat >{name} <<'END OF BLOCK'\n{block.to_run}END OF BLOCK\n"
    if block.file:
        body = save
    elif block.language == "python":
        body = f"{save}python {name}\n"
    elif block.language == "toml":
        body = f"{save}mqrl init {name} --store {name}.runs\n"
    else:
        body = block.to_run
    return f'echo "--- {block.place}"\n{body}'


def _with_stand_ins(script: str, shell: Shell, root: Path, servers: ExitStack) -> str:
    ports = {port: str(free_port()) for port in PORTS}
    shell.env["MQRL_GATEWAY"] = f"tcp://{HOST}:{ports['5555']}"
    elsewhere = re.findall(r"\w://[^\s\"']+", re.sub(f"{REDIS}|{S3}|s3://{BUCKET}/", "", script))
    elsewhere = [url for url in elsewhere if not re.search(f"//{HOST}:({'|'.join(PORTS)})\\b", url)]
    assert not elsewhere, f"No stand-in for {elsewhere}. There are {REDIS}, {S3} and loopback ports {PORTS}."
    script = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: ports[port[0]], script)
    if REDIS in script:
        redis = servers.enter_context(RedisServer(root, args=["--requirepass", "PASSWORD"]))
        script = script.replace(REDIS, f"redis://:PASSWORD@{HOST}:{redis.port}")
    if f"s3://{BUCKET}/" in script:
        minio = servers.enter_context(Minio(root))
        with closing(minio.client()) as client:
            client.create_bucket(Bucket=BUCKET)
        shell.env |= minio.env()
        script = script.replace(S3, minio.url)
    return script
