"""A private virtual environment for each peer, run in a network namespace with only loopback."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.processes import BenchmarkError

ENVIRONMENTS = Path(__file__).resolve().parents[1] / ".peers"
TORCH = "torch==2.13.0"

# With process ids and shared memory of its own too, so that a peer leaves nothing behind, however it ends.
OFFLINE = (
    *("unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *(
        "sh",
        "-c",
        'PATH="$PATH:/usr/sbin:/sbin"; ip link set lo up && mount -t tmpfs shm /dev/shm && exec "$@"',
    ),
    "sh",
)


def offline_python(peer: str, requirements: Sequence[str]) -> list[str]:
    """The command that starts the peer's interpreter, installing the peer on first use."""
    _check_namespaces()
    return [*OFFLINE, str(_install(peer, requirements))]


@contextlib.contextmanager
def private_home() -> Iterator[dict[str, str]]:
    """All of a peer's environment variables. None of the caller's credentials or settings is among them."""
    with tempfile.TemporaryDirectory(prefix="peer-") as home:
        # Without this file, Ray asks the cloud's metadata address, even with its usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "WANDB_MODE": "disabled",
        }


def _check_namespaces() -> None:
    if shutil.which("unshare") is None:
        reason = "`unshare` is not on PATH"
    else:
        probe = subprocess.run([*OFFLINE, "true"], capture_output=True, text=True, check=False)
        if probe.returncode == 0:
            return
        reason = probe.stderr.strip()
    raise BenchmarkError(
        f"Peers run only in a network namespace of their own, and none could be made: {reason}. "
        "Use a Linux machine that has util-linux and iproute2, and permits unprivileged user namespaces."
    )


def _install(peer: str, requirements: Sequence[str]) -> Path:
    folder = ENVIRONMENTS / peer
    python = folder / "bin" / "python"
    receipt = folder / "installed.txt"
    wanted = "\n".join([TORCH, *requirements])
    if python.exists() and receipt.exists() and receipt.read_text() == wanted:
        return python

    print(f"Installing {peer} in {folder}", file=sys.stderr)
    pip = [str(python), "-I", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    # torch goes in first and alone: left to a peer's version range, pip picks the newest CUDA build.
    for step in (
        [sys.executable, "-m", "venv", "--clear", str(folder)],
        [*pip, TORCH],
        [*pip, *requirements],
    ):
        if subprocess.run(step, stdout=sys.stderr, check=False).returncode != 0:
            raise BenchmarkError(
                f"Could not install {peer}: `{' '.join(step)}` failed; see its output above."
            )
    receipt.write_text(wanted)
    return python
