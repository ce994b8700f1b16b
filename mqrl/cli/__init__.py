"""The `mqrl` command."""

import contextlib
import os
import sys
import time

STARTED_AT = time.monotonic()

_FIRST_CHILD = {"train": "learner", "collector": "collector"}  # by command


def main() -> None:
    # A service manager may close these, and a socket must not then take their descriptors.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    status: str | int | None = 0
    with contextlib.ExitStack() as early:
        try:
            words = sys.argv[1:]
            if words and words[0] in _FIRST_CHILD and not {"-h", "--help"} & set(words):
                from mqrl.fleet.head_start import head_start

                early.enter_context(head_start(_FIRST_CHILD[words[0]]))
            from mqrl.cli.app import run
        except KeyboardInterrupt:
            sys.exit("Stopped before anything had started.")

        try:
            run()
        except SystemExit as ending:
            status = ending.code
    if "WORLD_SIZE" in os.environ and words[:1] in (["learner"], ["train"]) and isinstance(status, int):
        from mqrl.fleet.torchrun import leave

        leave(status)
    sys.exit(status)
