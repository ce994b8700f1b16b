"""Builds the example in C."""

import shutil
import subprocess
from pathlib import Path

from tests.support.servers import MissingServer

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCE = CHECKOUT / "examples" / "cartpole_sim.c"
CONFIG = SOURCE.with_suffix(".toml")


def build(folder: Path, source: Path = SOURCE) -> Path:
    if not shutil.which("cc"):
        raise MissingServer("There is no C compiler; install gcc or clang.")
    program, strict = folder / source.stem, ["-std=c11", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", "-O2", *strict, "-o", program, source, *libzmq(), "-lm"], check=True)
    return program


def libzmq() -> list[str]:
    prefix = (CHECKOUT / ".venv" / "servers" / "zeromq").resolve()
    if (prefix / "include" / "zmq.h").exists():
        return [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lzmq"]
    try:
        return subprocess.check_output(["pkg-config", "--cflags", "--libs", "libzmq"], text=True).split()
    except (OSError, subprocess.CalledProcessError):
        raise MissingServer("libzmq's headers are not installed; `make servers` gets them.") from None
