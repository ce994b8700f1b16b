"""The `mqrl` command."""

import time

STARTED_AT = time.monotonic()


def main() -> None:
    from mqrl.cli.app import run

    run()
