"""A virtual environment with the light install, made the way that the manual says."""

import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def install_light(folder, extras=""):
    """Returns its bin folder. It builds from a copy, since a build leaves files in its source."""
    source, venv = Path(folder) / "source", Path(folder) / "venv"
    for name in ("mqrl", "light"):
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "build"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-I", "-m", "pip", "--python", venv / "bin" / "python"]
    project = f"{source / 'light'}[{extras}]" if extras else source / "light"
    subprocess.run([*pip, "install", "-q", "-c", CHECKOUT / "constraints.txt", project], check=True)
    return venv / "bin"
