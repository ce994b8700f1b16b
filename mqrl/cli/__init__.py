"""The `mqrl` command."""

import os
import sys
import time

STARTED_AT = time.monotonic()


def main() -> None:
    # A service manager may close these, and a socket must not then take their descriptors.
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    try:
        from mqrl.cli.app import run
    except KeyboardInterrupt:
        sys.exit("Stopped before anything had started.")

    run()
