"""`mqrl top`: the live view.

Charts made of characters.
"""

import contextlib
import os
import select
import sys
import termios
import textwrap
import time
import tty
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Annotated

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.text import Text
from typer import Option

from mqrl.api.terminal import number, showing_logs
from mqrl.broker.view import read_view
from mqrl.cli import options as o
from mqrl.cli.output import counted, one_line, print_result, table
from mqrl.cli.snapshot import RunSnapshot, find
from mqrl.cli.status import WORKER_COLUMNS, status_rows, worker_rows
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.location import RunLocation
from mqrl.run.reports.status import status_of
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.events import read_events

MAX_POINTS = 2000
LABEL = 9  # columns before a row's text

# The last go first when the terminal is narrow, or low.
_COLUMNS = ("worker", "state", ">steps/s", ">version", ">dropped", "role", ">waits", "host", ">slot", ">pid")
_ROWS = ("speed", "queue", "lag", "league", "policies", "advice", "steps", "refused", "blocked", "replay")
_STATES = {"running": "green", "finished": "cyan", "paused": "yellow", "waiting": "yellow", "stopped": "red"}


@o.grouped
def top(
    every_s: Annotated[float, Option("--every", metavar="SECONDS", help="Between two looks.")] = 1.0,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Watch the run: return curve, rates, queue, lag and workers. Off a terminal, print it once."""
    if not 0.1 <= every_s <= 3600:
        raise BadInput(f"--every is from 0.1 to 3600 seconds, not {every_s:g}.")
    watch, console = Watch(where.locate()), Console(highlight=False)
    if as_json:
        return print_result("", {**watch.found.status, "curve": watch.points}, as_json=True)
    if not (sys.stdout.isatty() and console.is_terminal) or console.is_dumb_terminal:
        text = "\n".join(line.plain.rstrip() for line in frame(watch, console.width, 40)[:-1])
        return print_result(_encodable(text, console.encoding))
    with (
        contextlib.suppress(KeyboardInterrupt),
        showing_logs(lambda _: None),
        _keys() as next_key,
        Live(console=console, screen=True, auto_refresh=False) as live,
    ):
        due, drawn = time.monotonic() + every_s, None
        while next_key(0.1 if drawn else 0) not in (b"q", b"Q", b"\x04"):
            if time.monotonic() >= due:
                watch.refresh()
                due = time.monotonic() + every_s
            if drawn != (drawn := (due, console.size)):
                screen = Text("\n", no_wrap=True).join(frame(watch, *console.size))
                screen.plain = _encodable(screen.plain, console.encoding)
                live.update(screen, refresh=True)
    return None


class Watch:
    """A run's status, and the recent past that the charts show."""

    def __init__(self, place: RunLocation) -> None:
        self.found: RunSnapshot = find(place)
        self.trouble: str | None = None
        self.trends: dict[str, deque[float]] = {row: deque(maxlen=60) for row in ("speed", "queue", "lag")}
        self._place = RunLocation(place.store, self.found.name, place.redis)
        state = newest_state(self.found.objects)
        rows = [*read_events(self.found.objects, "learner"), *(state["charts"]["rows"] if state else ())]
        returns = {row["step"]: row["scalars"].get("episodes/return") for row in rows}
        self.points = sorted((steps, value) for steps, value in returns.items() if value is not None)
        self._note()

    def refresh(self) -> None:
        """It outlasts an outage, and finds the new server of a run that is resumed."""
        found = self.found
        try:
            if found.broker and found.status["state"] == "running" and not self.trouble:
                view = read_view(found.broker)
                news = status_of(found.objects, found.head, found.broker, view)
                self.found = RunSnapshot(found.objects, found.head, found.broker, view, *news)
            else:
                self.found = find(self._place)
                if found.broker:
                    found.broker.close()
        except MqrlError as error:
            self.trouble = str(error)
        else:
            self.trouble = None
            self._note()

    def _note(self) -> None:
        status, steps = self.found.status, self.found.summary["trained_steps"]
        now = {"speed": status["steps_per_s"], "queue": status["queue"]["bytes"], "lag": status["lag"]["p50"]}
        for row, value in now.items():
            self.trends[row].append(value)
        if status["return_mean"] is not None:
            # A restarted learner goes back a little.
            self.points = [
                *(point for point in self.points if point[0] < steps),
                (steps, status["return_mean"]),
            ]
        while len(self.points) > MAX_POINTS:
            self.points = self.points[::-2][::-1]


def frame(watch: Watch, width: int, height: int) -> list[Text]:
    """At most `height` lines, none wider than `width`."""
    found = watch.found
    rows = {label: one_line(text, 2000) for label, text in status_rows(found).items() if text}
    title = Text(rows.pop("run"), "bold")
    title.highlight_regex(rf"(?<=: ){found.status['state']}", _STATES.get(found.status["state"]))
    head = [title, *(_row(label, rows.pop(label)) for label in ("version", "return"))]
    if watch.trouble or found.may_be_live:
        warning = watch.trouble or "This is the last checkpoint. Name a live run's Redis with --redis."
        head += [Text(line, "red") for line in textwrap.wrap(one_line(warning), width)[:3]]
    rows.setdefault("speed", "0 steps/s")
    room, facts = height - len(head) - 1, list[Text]()
    for label in (*_ROWS, *(label for label in rows if label not in _ROWS)):
        fact = _fact(label, rows[label], watch.trends.get(label), width) if label in rows else []
        if len(facts) + len(fact) <= max(room * 2 // 5, min(3, room)):
            facts += fact
    room -= len(facts)
    chart_height = min(max(room - len(found.status["workers"]) - 3, room // 2), 16)
    chart = (
        [Text(line, "cyan") for line in curve(watch.points, width, chart_height)]
        if watch.points and chart_height >= 3
        else []
    )
    body = [*head, *chart, *facts, *_workers(found, width, room - len(chart))]
    lines = [*body[: height - 1], Text("q quits", "dim")]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _row(label: str, text: str) -> Text:
    return Text.assemble((label.ljust(LABEL), "dim"), text)


def _fact(label: str, text: str, trend: deque[float] | None, width: int) -> list[Text]:
    if trend is None:
        wrapped = textwrap.wrap(text, max(width - LABEL, 1))[:3]
        return [_row("" if n else label, line) for n, line in enumerate(wrapped)]
    line, bars = _row(label, text), min(width - LABEL - 48, 60)
    if bars >= 8 and line.cell_len < LABEL + 48:
        line.pad_right(LABEL + 48 - line.cell_len)
        line.append(sparkline(trend, bars), "cyan")
    return [line]


def _workers(found: RunSnapshot, width: int, height: int) -> list[Text]:
    """With as many columns and rows as fit."""
    listed = worker_rows(found.status["workers"])
    if height < 3 or not listed:
        return []
    shown = listed if len(listed) <= height - 2 else listed[: height - 3]
    for count in range(len(_COLUMNS), 1, -1):
        kept = [n for n, column in enumerate(WORKER_COLUMNS) if column in _COLUMNS[:count]]
        lines = table([WORKER_COLUMNS[n] for n in kept], [[row[n] for n in kept] for row in shown])
        if cell_len(lines[0]) + 10 <= width:  # which leaves `state` 15 columns
            break
    more = [Text(f"and {counted(len(listed) - len(shown), 'more worker')}", "dim")] * (shown is not listed)
    return [Text(), Text(lines[0].ljust(width), "reverse"), *map(Text, lines[1:]), *more]


def _encodable(text: str, encoding: str) -> str:
    with contextlib.suppress(UnicodeEncodeError):
        text.encode(encoding)
        return text
    return "".join(
        c if c.isascii() else "|" if c in "┤│" else "*" if "\u2580" <= c <= "\u28ff" else "?" for c in text
    )


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float], bytes | None]]:
    """A function that waits up to so many seconds for a key."""
    if not sys.stdin.isatty():
        yield time.sleep
        return
    terminal = sys.stdin.fileno()
    before = termios.tcgetattr(terminal)

    def next_key(seconds: float) -> bytes | None:
        if not select.select([terminal], [], [], seconds)[0]:
            return None
        return os.read(terminal, 1) or b"q"  # a terminal that has closed

    tty.setcbreak(terminal)
    try:
        yield next_key
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSADRAIN, before)


_BARS = "▁▂▃▄▅▆▇█"
_BLANK_BRAILLE = 0x2800
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # by row and column within a character


def sparkline(values: Sequence[float], width: int) -> str:
    """The last `width` values, from zero up."""
    shown = list(values)[-width:]
    top = max(shown, default=0) or 1
    return "".join(_BARS[round(max(value, 0) / top * (len(_BARS) - 1))] for value in shown).ljust(width)


def curve(points: Sequence[tuple[float, float]], width: int, height: int) -> list[str]:
    """`height` lines, of which the last names the ends of the x axis, in steps."""
    xs, ys = zip(*points, strict=True)
    rows, low, high = height - 1, min(ys), max(ys)
    labels = [number(high), *[""] * (rows - 2), number(low)]
    margin = max(map(len, labels))
    columns = max(width - margin - 2, 1)
    dots = [(_scaled(x, 0, max(xs), 2 * columns), _scaled(-y, -high, -low, 4 * rows)) for x, y in points]
    cells = [[0] * columns for _ in range(rows)]
    for (x0, y0), (x1, y1) in pairwise([dots[0], *dots]):
        for n in range((length := max(abs(x1 - x0), abs(y1 - y0), 1)) + 1):
            x, y = round(x0 + (x1 - x0) * n / length), round(y0 + (y1 - y0) * n / length)
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    drawn = ("".join(chr(_BLANK_BRAILLE + cell) if cell else " " for cell in row) for row in cells)
    lines = [
        f"{label:>{margin}} {'┤' if label else '│'}{row}" for label, row in zip(labels, drawn, strict=True)
    ]
    return [*lines, f"{'':>{margin}}  0{f'{max(xs):,.0f} steps':>{max(columns - 1, 1)}}"]


def _scaled(value: float, low: float, high: float, count: int) -> int:
    return round((value - low) / (high - low) * (count - 1)) if high > low else count // 2
