"""The hardware and software that a result was measured on."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil


def hardware() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}, "
        f"Python {platform.python_version()}"
    )


def mqrl_versions() -> dict[str, str]:
    return {
        name: _version(name)
        for name in ("mqrl", "torch", "onnxruntime", "numpy", "gymnasium", "ale-py", "redis")
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
