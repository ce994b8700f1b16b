"""The `mqrl` command."""

import sys
import time

STARTED_AT = time.monotonic()


def main() -> None:
    try:
        from mqrl.cli.app import run
    except KeyboardInterrupt:
        sys.exit("Stopped before anything had started.")

    run()
