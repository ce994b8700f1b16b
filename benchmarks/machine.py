"""The hardware and software that a result was measured on."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil


def hardware() -> str:
    about = dict(
        re.findall(r"^(model name|cpu family)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    )
    # A virtual machine gives all generations of a CPU one name.
    family = f" (family {about['cpu family']})" if "cpu family" in about else ""
    return (
        f"{about.get('model name', platform.machine())}{family}, {len(os.sched_getaffinity(0))} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()} {platform.release()}, "
        f"Python {platform.python_version()}"
    )


def has_bfloat16() -> bool:
    return (file := Path("/proc/cpuinfo")).exists() and "_bf16" in file.read_text()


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
