"""What commands give the user: results on standard output, tables and confirmations."""

import contextlib
import json
import select
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mqrl.api.terminal import printable, say
from mqrl.errors import BadInput, MqrlError

PIPED_ANSWER_S = 2.0


def print_result(text: str, data: Any = None, *, as_json: bool = False) -> None:
    """Prints a command's result to standard output: `text`, or with `as_json`, `data`."""
    shown = json.dumps(data, allow_nan=False) if as_json else printable(text)
    encoding = sys.stdout.encoding or "utf-8"  # which may lack the letters of another host's name
    print(shown.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def confirm(notice: str, *, yes: bool) -> None:
    """Says what a command is about to do, and raises unless the user agrees."""
    say(notice)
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


def size(count: float) -> str:
    """Formats a number of bytes."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.{2 if count < 10 * scale else 0}f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, in the singular or the plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(value: object, longest: int = 500) -> str:
    """Puts a value on one line, since a line break in a worker's text could pass for a line of mqrl's own."""
    text = "-" if value is None else " ".join(printable(str(value)).split())
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def labelled(rows: Mapping[str, object]) -> list[str]:
    """Formats rows as a label and a text each. Rows with no text are left out."""
    return [f"{label:<8} {one_line(text, 2000)}" for label, text in rows.items() if text]


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Formats rows under headings. A heading that starts with > aligns right.

    Only the last column may be long.
    """
    last = len(headings) - 1
    cells = [[heading.lstrip(">") for heading in headings]]
    cells += [[one_line(cell, 1000 if n == last else 64) for n, cell in enumerate(row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [str.rjust if heading.startswith(">") else str.ljust for heading in headings]
    return [
        "  ".join(side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True)).rstrip()
        for row in cells
    ]
