"""Writes messages and logs to standard error, and formats the numbers in them. It imports little."""

import contextlib
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escapes control codes, so that no name or error from a user or another host can steer the terminal."""
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(text: str) -> None:
    """Prints a message to standard error."""
    with contextlib.suppress(OSError):  # a closed terminal must not keep a run from saving
        print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)  # whole, beside other threads


def showing_logs(
    show: Callable[[str], None] = say, level: int = logging.INFO
) -> contextlib.AbstractContextManager[None]:
    """Sends mqrl's log messages to `show`, and nowhere else, while it is entered."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            show(record.getMessage())

    return logging_to(Handler(level))


class _Router(logging.Handler):
    """Gives each record to the handler of the run that logged it, or else to the newest handler."""

    def __init__(self) -> None:
        super().__init__()
        self._own = ContextVar[logging.Handler | None]("handler", default=None)
        self._handlers: list[logging.Handler] = []
        self._changing = threading.Lock()
        self._before: tuple[list[logging.Handler], int, bool]

    def emit(self, record: logging.LogRecord) -> None:
        handlers, own = list(self._handlers), self._own.get()
        for handler in [own] if own and own in handlers else handlers[-1:]:
            if record.levelno >= handler.level:
                handler.handle(record)

    @contextlib.contextmanager
    def to(self, handler: logging.Handler) -> Iterator[None]:
        """Sends mqrl's log records to the handler while it is entered. Runs may overlap in any order."""
        logger = logging.getLogger("mqrl")
        with self._changing:
            if not self._handlers:
                self._before = logger.handlers, logger.level, logger.propagate
                logger.handlers, logger.propagate = [self], False
                logger.setLevel(logging.INFO)
            self._handlers.append(handler)
        token = self._own.set(handler)
        try:
            yield
        finally:
            self._own.reset(token)
            with self._changing:
                self._handlers.remove(handler)
                if not self._handlers:
                    logger.handlers, level, logger.propagate = self._before
                    logger.setLevel(level)


logging_to = _Router().to


def number(value: float | None) -> str:
    """Formats a number with about four significant digits."""
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def listed_numbers(values: Mapping[str, float]) -> str:
    """Formats named numbers, as in "is_success 0.9, cost 12"."""
    return ", ".join(f"{name} {number(value)}" for name, value in values.items())


def duration(seconds: float) -> str:
    """Formats seconds as M:SS or H:MM:SS."""
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def stage_text(curriculum: dict[str, int]) -> str:
    return f"stage {curriculum['stage']} of {curriculum['stages']}"
