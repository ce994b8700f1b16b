"""`mqrl top`, the live view of a run, with its charts made of characters."""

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

from mqrl.api.steering import RunSnapshot, take_snapshot
from mqrl.api.terminal import number, showing_logs
from mqrl.broker.view import read_view
from mqrl.cli import options as o
from mqrl.cli.output import counted, one_line, print_result, table
from mqrl.cli.status import WORKER_COLUMNS, status_rows, worker_rows
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.location import RunLocation
from mqrl.run.reports.status import status_of
from mqrl.run.stored.checkpoints import newest_state
from mqrl.run.stored.events import read_events

MAX_POINTS = 2000
LABEL = 9  # columns before a row's text

# In order of importance: the last are dropped first when the terminal is small.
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
    watch, console = Watch(RunLocation.of(*where)), Console(highlight=False)
    if as_json:
        return print_result("", {**watch.snapshot.status, "curve": watch.points}, as_json=True)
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

    def __init__(self, location: RunLocation) -> None:
        self.snapshot: RunSnapshot = take_snapshot(location)
        self.problem: str | None = None
        self.trends: dict[str, deque[float]] = {row: deque(maxlen=60) for row in ("speed", "queue", "lag")}
        self._location = RunLocation(location.store, self.snapshot.name, location.redis)
        state = newest_state(self.snapshot.objects)
        rows = [*read_events(self.snapshot.objects, "learner"), *(state["charts"]["rows"] if state else ())]
        returns = {row["step"]: row["scalars"].get("episodes/return") for row in rows}
        self.points = sorted((steps, value) for steps, value in returns.items() if value is not None)
        self._record_trends()

    def refresh(self) -> None:
        """Reads the status again. It outlasts an outage, and finds the new server of a resumed run."""
        snapshot = self.snapshot
        try:
            if snapshot.broker and snapshot.status["state"] == "running" and not self.problem:
                view = read_view(snapshot.broker)
                status_and_summary = status_of(snapshot.objects, snapshot.raw_record, snapshot.broker, view)
                self.snapshot = RunSnapshot(
                    snapshot.objects, snapshot.raw_record, snapshot.broker, view, *status_and_summary
                )
            else:
                self.snapshot = take_snapshot(self._location)
                if snapshot.broker:
                    snapshot.broker.close()
        except MqrlError as error:
            self.problem = str(error)
        else:
            self.problem = None
            self._record_trends()

    def _record_trends(self) -> None:
        status, steps = self.snapshot.status, self.snapshot.summary["trained_steps"]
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
    """Lays out one screen of at most `height` lines, none wider than `width`."""
    snapshot = watch.snapshot
    rows = {label: one_line(text, 2000) for label, text in status_rows(snapshot).items() if text}
    title = Text(rows.pop("run"), "bold")
    title.highlight_regex(rf"(?<=: ){snapshot.status['state']}", _STATES.get(snapshot.status["state"]))
    head = [title, *(_row(label, rows.pop(label)) for label in ("version", "return"))]
    if watch.problem or snapshot.may_be_live:
        warning = watch.problem or "This is the last checkpoint. Name a live run's Redis with --redis."
        head += [Text(line, "red") for line in textwrap.wrap(one_line(warning), width)[:3]]
    rows.setdefault("speed", "0 steps/s")
    spare, details = height - len(head) - 1, list[Text]()
    for label in (*_ROWS, *(label for label in rows if label not in _ROWS)):
        detail = _detail_lines(label, rows[label], watch.trends.get(label), width) if label in rows else []
        if len(details) + len(detail) <= max(spare * 2 // 5, min(3, spare)):
            details += detail
    spare -= len(details)
    chart_height = min(max(spare - len(snapshot.status["workers"]) - 3, spare // 2), 16)
    chart = (
        [Text(line, "cyan") for line in curve(watch.points, width, chart_height)]
        if watch.points and chart_height >= 3
        else []
    )
    body = [*head, *chart, *details, *_workers(snapshot, width, spare - len(chart))]
    lines = [*body[: height - 1], Text("q quits", "dim")]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _row(label: str, text: str) -> Text:
    return Text.assemble((label.ljust(LABEL), "dim"), text)


def _detail_lines(label: str, text: str, trend: deque[float] | None, width: int) -> list[Text]:
    """Returns the lines of one status row: wrapped text, or one line with a sparkline."""
    if trend is None:
        wrapped = textwrap.wrap(text, max(width - LABEL, 1))[:3]
        return [_row("" if n else label, line) for n, line in enumerate(wrapped)]
    line, bars = _row(label, text), min(width - LABEL - 48, 60)
    if bars >= 8 and line.cell_len < LABEL + 48:
        line.pad_right(LABEL + 48 - line.cell_len)
        line.append(sparkline(trend, bars), "cyan")
    return [line]


def _workers(snapshot: RunSnapshot, width: int, height: int) -> list[Text]:
    """Returns the table of workers, with as many columns and rows as fit."""
    listed = worker_rows(snapshot.status["workers"])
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
    """Returns the text, with ASCII stand-ins if the terminal's encoding lacks any of its characters."""
    with contextlib.suppress(UnicodeEncodeError):
        text.encode(encoding)
        return text
    return "".join(
        c if c.isascii() else "|" if c in "┤│" else "*" if "\u2580" <= c <= "\u28ff" else "?" for c in text
    )


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float], bytes | None]]:
    """Yields a function that waits up to so many seconds for a key, and returns it."""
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
    """Draws the last `width` values as bars that start at zero."""
    shown = list(values)[-width:]
    top = max(shown, default=0) or 1
    return "".join(_BARS[round(max(value, 0) / top * (len(_BARS) - 1))] for value in shown).ljust(width)


def curve(points: Sequence[tuple[float, float]], width: int, height: int) -> list[str]:
    """Draws a line chart in `height` lines of Braille dots. The last line labels the x axis, in steps."""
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
    """Maps a value between `low` and `high` to one of `count` positions."""
    return round((value - low) / (high - low) * (count - 1)) if high > low else count // 2
