"""Shows the logs and the progress of running roles on standard error, as text or as one JSON object a line.

As text, progress is one line that redraws on a terminal or in a notebook, and else a plain line now and then.
"""

import contextlib
import json
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from mqrl.api.terminal import duration, logging_to, number, printable, say, showing_logs, stage_text
from mqrl.config.sections import SUCCESS_KEYS
from mqrl.errors import BadInput, MqrlError, nearest
from mqrl.fleet.launch import Watcher
from mqrl.fleet.supervisor import Interrupted
from mqrl.run.record import Record
from mqrl.run.reports.status import Status

log = logging.getLogger(__name__)

FORMATS = ("text", "json")
PROGRESS_EVERY_S = 10.0

_PROGRESS = ("state", "version", "updates", "return_mean", "steps_per_s", "bottleneck", "steps", "lag")

PLAIN_EVERY_S = 2.0
PLAIN_SLOWEST_S = 30.0
CELL_COLUMNS = 110

_ERASE = "\r\x1b[J"
_BOLD, _PLAIN = "\x1b[1m", "\x1b[m"
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


@contextlib.contextmanager
def logging_as(
    log_format: str | None,
    *,
    progress: bool,
    quiet: bool = False,
    redraw: bool = True,
    prefix: Callable[[], str] | None = None,
) -> Iterator[Watcher | None]:
    """Shows logs in the chosen format, and yields the function that shows progress, if that is wanted.

    Text is in whole lines where they have a `prefix`, or where it may not `redraw`.
    """
    level, progress = logging.WARNING if quiet else logging.INFO, progress and not quiet
    show = (lambda text: say(prefix() + text)) if prefix else say
    if _is_json(log_format):
        with logging_to(_JsonHandler(level)):
            yield _progress_lines() if progress else None
    elif progress and redraw and not prefix and (line := _line_to_redraw()):
        with contextlib.closing(line), showing_logs(line.print_above):
            yield lambda *report: line.show(progress_parts(*report))
    else:
        with showing_logs(show, level):
            yield _plain_lines(show) if progress else None


class Reported(SystemExit):
    """Ends a command whose failure is already in its log."""


@contextlib.contextmanager
def reporting_failure(log_format: str | None) -> Iterator[None]:
    """With a JSON log, writes a failure as JSON too, and raises Reported. With text, it does nothing."""
    if not _is_json(log_format):
        yield
        return
    try:
        yield
    except MqrlError as error:
        _write(time.time(), "error", {"role": "supervisor", "message": str(error)})
        raise Reported(error.exit_status) from None
    except Interrupted:
        _write(time.time(), "info", {"role": "supervisor", "message": "Stopped before anything had started."})
        raise Reported(0) from None


def _is_json(log_format: str | None) -> bool:
    name = (log_format or os.environ.get("MQRL_LOG_FORMAT") or "text").strip().lower()
    if name not in FORMATS:
        raise BadInput(f"--log-format or MQRL_LOG_FORMAT cannot be {name[:40]!r}. {nearest(name, FORMATS)}")
    return name == "json"


class _JsonHandler(logging.Handler):
    """Writes each log record as one line of JSON."""

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"role": "supervisor", "message": self.format(record), **getattr(record, "fields", {})}
        _write(record.created, record.levelname.lower(), fields)


def _write(at: float, level: str, fields: dict[str, Any]) -> None:
    when = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
    say(json.dumps({"time": when, "level": level, **fields}))


def _progress_lines() -> Watcher:
    """Returns a watcher that logs the run's progress every `PROGRESS_EVERY_S`."""
    due = 0.0

    def watch(record: Record, status: Status, summary: dict[str, Any]) -> None:
        nonlocal due
        if status["updates"] and time.monotonic() >= due:
            due = time.monotonic() + PROGRESS_EVERY_S
            log.info("progress", extra={"fields": {key: status[key] for key in ("run", *_PROGRESS)}})

    return watch


def progress_parts(record: Record, status: Status, summary: dict[str, Any]) -> list[str]:
    """Returns the progress line's parts, most important first, since a narrow terminal loses the last."""
    learner = next((w for w in status["workers"] if w["role"] == "learner" and w["state"] != "standby"), None)
    if status["state"] == "finished":
        return ["finishing"]
    if status["state"] == "paused":
        return ["paused; `mqrl resume` goes on", f"{summary['trained_steps']:,} steps"]
    if status["state"] != "running" or learner is None:
        return ["waiting for the learner to start"]
    stop, steps = record.config.stop, status["steps"]
    problem = learner["problem"] or (str(learner["state"]).startswith("waiting") and learner["state"])
    goal = "" if stop.target_return is None else f" of {number(stop.target_return)}"
    judged = goal and record.config.judged
    pool = (status.get("league") or {}).get("pool")
    left_s = [60 * stop.minutes - summary["learner_seconds"]] if stop.minutes else []
    if stop.steps and status["steps_per_s"]:
        left_s.append((stop.steps - summary["trained_steps"]) / status["steps_per_s"])
    return [
        *([problem] if problem else []),
        *([f"best {number(summary['best_mean'])}{goal}"] if judged else []),
        *([stage_text(status["curriculum"])] if status["curriculum"] else []),
        f"return {number(status['return_mean'])}{'' if judged else goal}",
        *_demos_parts(status["demos"]),
        *(f"success {mean:.0%}" for key, mean in status["info"].items() if key in SUCCESS_KEYS),
        *([f"champion rated {pool[-1]['rating']:.0f}"] if pool else []),
        f"{summary['trained_steps']:,} steps",
        *(f"{steps[fate]:,} {fate}" for fate in ("dropped", "quarantined", "lost") if steps[fate]),
        f"{number(status['steps_per_s'])} steps/s",
        *([f"{duration(max(min(left_s), 0))} left"] if left_s else []),
        f"lag {status['lag']['p50']}",
        f"version {status['version']}",
    ]


def _demos_parts(demos: dict[str, Any] | None) -> list[str]:
    if not demos or (demos["return_mean"] is None and demos["state"] == "learned"):
        return []
    stage = {"playing": f" after {demos['episodes']:,} episodes", "cloning": ", being cloned"}
    return [f"demonstrator {number(demos['return_mean'])}{stage.get(demos['state'], '')}"]


def _plain_lines(show: Callable[[str], None]) -> Watcher:
    """Returns a watcher that prints whole lines, ever more rarely as the run goes on."""
    started = last = time.monotonic()

    def watch(record: Record, status: Status, summary: dict[str, Any]) -> None:
        nonlocal last
        now = time.monotonic()
        if now >= last + min(max(PLAIN_EVERY_S, (now - started) / 20), PLAIN_SLOWEST_S):
            last = now
            show(f"{duration(now - started)} {' | '.join(progress_parts(record, status, summary))}")

    return watch


def _line_to_redraw() -> "_LiveLine | None":
    """Returns the kind of progress line that standard error can redraw, if there is one."""
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return _CellLine()
    return _LiveLine() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else None


class _LiveLine:
    """A line that is redrawn in place.

    It never wraps, so that it can always be erased, and it leaves the cursor visible in case of a kill.
    """

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._parts: list[str] | None = ["starting"]  # None once closed
        self._draw()

    def show(self, parts: list[str]) -> None:
        with self._lock:
            if self._parts is not None:
                self._parts = parts
                self._draw()

    def print_above(self, text: str) -> None:
        with self._lock:
            self._draw(f"{printable(text)}\n")

    def close(self) -> None:
        with self._lock:
            self._parts = None
            self._draw()

    def _draw(self, above: str = "") -> None:
        with contextlib.suppress(OSError):  # a closed terminal must not keep a run from saving
            line = self._fitted(os.get_terminal_size(sys.stderr.fileno()).columns or 80)
            # The cursor rests at the line's start, where a terminal that is made narrower leaves it too.
            sys.stderr.write(f"{_ERASE}{above}{_NO_WRAP}{_BOLD}{line}{_PLAIN}{_WRAP}\r")
            sys.stderr.flush()

    def _fitted(self, columns: int) -> str:
        """Returns the line with as many of its parts as fit."""
        if self._parts is None:
            return ""
        first, *rest = (" ".join(printable(part).split()) for part in self._parts)
        line = f"{duration(time.monotonic() - self._started)} {first}"
        for part in rest:
            if len(f"{line} | {part}") >= columns:
                break
            line += f" | {part}"
        return line[: columns - 1]


class _CellLine(_LiveLine):
    """The same line in a notebook's cell, which knows a carriage return but no code that erases."""

    _drawn_at, _width = -math.inf, 0

    def _draw(self, above: str = "") -> None:
        # The kernel sends each redraw as a message, and a notebook that runs unattended keeps them all.
        if above or self._parts is None or time.monotonic() >= self._drawn_at + 1:
            line, blank = self._fitted(CELL_COLUMNS), " " * self._width
            sys.stderr.write(f"\r{blank}\r{above}{line}")
            sys.stderr.flush()
            self._drawn_at, self._width = time.monotonic(), len(line)
