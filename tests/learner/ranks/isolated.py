"""Runs a command with a network of its own, since torchrun's store listens on every interface."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

from tests.support.servers import MissingServer

_UNSHARE = ["unshare", "--map-root-user", "--net"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def isolated(*words):
    try:
        subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise MissingServer(f"torchrun needs a network namespace here: {error}") from None
    return [*_UNSHARE, sys.executable, "-m", __name__, *words]


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.execvp(sys.argv[1], sys.argv[1:])
