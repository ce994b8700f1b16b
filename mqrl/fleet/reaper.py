"""Outlives a supervisor that is killed, to end what it left. It reads the supervisor's notes until EOF."""

import json
import os
import signal
import sys
import time
from pathlib import Path

GRACE_S = 6.0


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    mark, children, folder, hold = sys.argv[1], [], None, None
    for line in sys.stdin:
        note = json.loads(line)
        if note.get("done"):
            return
        children = note["children"]
        if note["embedded"] and hold is None:
            from mqrl.fleet.embedded_lock import hold_server

            folder = Path(note["embedded"])
            hold = hold_server(folder)  # so that the children can still save

    deadline = time.monotonic() + GRACE_S  # the children saw the same EOF, and are stopping

    # Imported only now, since this process is idle for the whole run and should stay small.
    from mqrl.fleet.embedded import stop_if_unused
    from mqrl.fleet.family import kill_family, kill_group, relatives

    while time.monotonic() < deadline and any(process.pid in children for process in relatives(mark)):
        time.sleep(0.05)
    for pid in children:
        kill_group(pid)
    kill_family(mark)
    if folder and hold is not None:
        os.close(hold)
        stop_if_unused(folder)


if __name__ == "__main__":
    main()
