"""Text for people. Results go to standard output, and all else to standard error."""

import contextlib
import json
import logging
import re
import select
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mqrl.errors import BadInput, MqrlError

PIPED_ANSWER_S = 2.0

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Names and errors come from users and from other hosts. None of it may steer the terminal."""
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal must not keep a run from saving
        print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)  # whole, beside other threads


def answer(text: str, data: Any = None, *, as_json: bool = False) -> None:
    shown = json.dumps(data, allow_nan=False) if as_json else printable(text)
    encoding = sys.stdout.encoding or "utf-8"  # which may lack the letters of another host's name
    print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextlib.contextmanager
def showing_logs(show: Callable[[str], None] = say, level: int = logging.INFO) -> Iterator[None]:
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
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def size(count: float) -> str:
    """Of bytes."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.{2 if count < 10 * scale else 0}f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(value: object, longest: int = 500) -> str:
    """A line break in what a worker says could pass for a line of mqrl's own."""
    text = "-" if value is None else " ".join(printable(str(value)).split())
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def labelled(rows: Mapping[str, object]) -> list[str]:
    """Rows with nothing to say are left out."""
    return [f"{label:<8} {one_line(text, 2000)}" for label, text in rows.items() if text]


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """A heading that starts with > is set to the right. Only the last column may be long."""
    last = len(headings) - 1
    cells = [[heading.lstrip(">") for heading in headings]]
    cells += [[one_line(cell, 1000 if n == last else 64) for n, cell in enumerate(row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return [
        "  ".join(side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True)).rstrip()
        for row in cells
    ]


def confirm(net_spec: str, *, yes: bool) -> None:
    """Says what a command is about to do, and raises unless it may."""
    say(net_spec)
    if yes:
        return
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    reply = ""
    with contextlib.suppress(OSError, ValueError, KeyboardInterrupt):
        # A script's standard input may be a pipe that nobody will ever write to.
        if sys.stdin.isatty() or select.select([sys.stdin], [], [], PIPED_ANSWER_S)[0]:
            reply = sys.stdin.readline(100)
    if not (reply.endswith("\n") and sys.stdin.isatty()):
        say("")
    if not reply and not sys.stdin.isatty():
        raise BadInput("Nobody answered, so nothing was changed. Give --yes to go on without being asked.")
    if reply.strip().lower() not in ("y", "yes"):
        raise MqrlError("Nothing was changed.")
