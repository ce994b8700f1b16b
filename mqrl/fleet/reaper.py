"""A small process that outlives a killed supervisor, to end the processes and the server that it left."""

import fcntl
import json
import os
import signal
import sys
import time
from pathlib import Path

GRACE_S = 6.0


def main() -> None:
    """Reads the supervisor's notes until EOF, and cleans up unless the last note said that all is done."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    tag, children, folder, hold = sys.argv[1], [], None, None
    for line in sys.stdin:
        note = json.loads(line)
        if note.get("done"):
            return
        children = note["children"]
        if note["server_lock"] and hold is None:  # keeps the server up, so that the children can still save
            folder = Path(note["server_lock"]).parent
            hold = os.open(note["server_lock"], os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(hold, fcntl.LOCK_SH)

    deadline = time.monotonic() + GRACE_S  # the children saw the same EOF, and are stopping

    # Imported only now, since this process is idle for the whole run and should stay small.
    from mqrl.fleet.embedded import stop_if_unused
    from mqrl.fleet.process import kill_group, kill_tagged, tagged_processes

    while time.monotonic() < deadline and any(process.pid in children for process in tagged_processes(tag)):
        time.sleep(0.05)
    for pid in children:
        kill_group(pid)
    kill_tagged(tag)
    if folder and hold is not None:
        os.close(hold)
        stop_if_unused(folder)


if __name__ == "__main__":
    main()
