"""The supervisor's line to its reaper, which ends what is left if the supervisor is killed."""

import contextlib
import json
import subprocess
from pathlib import Path

from mqrl.fleet.spawn import child_environment, python_command


class ReaperLink:
    def __init__(self, family: str) -> None:
        self.server_folder: Path | None = None  # of an embedded server that the children need to save
        self._family = family
        self._process: subprocess.Popen[bytes] | None = None

    def tell(self, children: list[int]) -> None:
        """Their pids. It starts a reaper if there is none, or if that has been killed."""
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                python_command("mqrl.fleet.reaper", self._family), bufsize=0, env=child_environment(),
                stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                start_new_session=True,
            )  # fmt: skip
        note = {"children": children, "embedded": self.server_folder and str(self.server_folder)}
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(note).encode() + b"\n")

    def dismiss(self) -> None:
        if self._process:
            with contextlib.suppress(OSError):
                self._process.communicate(b'{"done": true}\n')
