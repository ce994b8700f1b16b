"""Writes messages and logs to standard error, and formats the numbers in them. It imports little."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterator

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control codes, so that no name or error from a user or another host can steer the terminal."""
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(text: str) -> None:
    """Prints a message to standard error."""
    with contextlib.suppress(OSError):  # a closed terminal must not keep a run from saving
        print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)  # whole, beside other threads


@contextlib.contextmanager
def showing_logs(show: Callable[[str], None] = say, level: int = logging.INFO) -> Iterator[None]:
    """Sends mqrl's log messages to `show`, and nowhere else, while it is entered."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    logger = logging.getLogger("mqrl")
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [Handler()], False
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[0], before[2]
        logger.setLevel(before[1])


def number(value: float | None) -> str:
    """Formats a number with about four significant digits."""
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    """Formats seconds as M:SS or H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
