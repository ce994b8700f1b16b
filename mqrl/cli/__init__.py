"""The `mqrl` command."""

import atexit
import contextlib
import gc
import os
import sys
import time

STARTED_AT = time.monotonic()

_FIRST_CHILD = {"train": "learner", "collector": "collector"}  # by command


def main() -> None:
    """Runs the `mqrl` command. It spawns its first child at once, so that the two import side by side."""
    # A service manager may close these, and a socket must not then take their descriptors.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    # Collections find nothing in what imports make, and free nothing that matters at the exit.
    gc.disable()
    atexit.register(gc.freeze)
    status: str | int | None = 0
    with contextlib.ExitStack() as early:
        try:
            words = sys.argv[1:]
            if words and words[0] in _FIRST_CHILD and {"-h", "--help", "--debug"}.isdisjoint(words):
                from mqrl.fleet.spawn import early_child

                early.enter_context(early_child(_FIRST_CHILD[words[0]]))
            from mqrl.cli.app import run
        except KeyboardInterrupt:
            sys.exit("Stopped before anything had started.")

        try:
            run(_collect_from_now_on)
        except SystemExit as ending:
            status = ending.code
    if "WORLD_SIZE" in os.environ and words[:1] in (["learner"], ["train"]) and isinstance(status, int):
        from mqrl.fleet.torchrun import leave

        leave(status)
    sys.exit(status)


def _collect_from_now_on() -> None:
    """Turns the garbage collector back on, for all but what the imports made."""
    gc.freeze()
    gc.enable()
