"""Live progress: one line that redraws on a terminal, and a plain line every few seconds elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from mqrl.cli.terminal import duration, number, printable, say, showing_logs
from mqrl.fleet.launch import Watcher
from mqrl.run.record import Record
from mqrl.run.status import Status

PLAIN_EVERY_S = 2.0
PLAIN_SLOWEST_S = 30.0


@contextlib.contextmanager
def showing_progress() -> Iterator[Watcher]:
    with _live() if sys.stderr.isatty() else _plain() as watch:
        yield watch


def progress_line(record: Record, status: Status, summary: dict[str, Any]) -> str:
    learner = next((w for w in status["workers"] if w["role"] == "learner" and w["state"] != "standby"), None)
    if status["state"] == "finished":
        return "finishing"
    if status["state"] != "running" or learner is None:
        return "waiting for a learner"
    stop, steps = record.config.stop, status["steps"]
    parts = [
        f"return {number(status['return_mean'])}"
        + ("" if stop.target_return is None else f" of {number(stop.target_return)}"),
        f"{steps['consumed']:,} steps",
        f"{number(status['steps_per_s'])} steps/s",
        f"lag {status['lag']['p50']}",
        f"version {status['version']}",
    ]
    left_s = [60 * stop.minutes - summary["learner_seconds"]] if stop.minutes else []
    if stop.steps and status["steps_per_s"]:
        left_s.append((stop.steps - steps["consumed"]) / status["steps_per_s"])
    if left_s:
        parts.append(f"{duration(max(min(left_s), 0))} left")
    parts += [f"{steps[fate]:,} {fate}" for fate in ("dropped", "quarantined", "lost") if steps[fate]]
    if trouble := learner["problem"] or (
        learner["state"] if str(learner["state"]).startswith("waiting") else None
    ):
        parts.append(trouble)
    return " | ".join(parts)


@contextlib.contextmanager
def _plain() -> Iterator[Watcher]:
    started = last = time.monotonic()

    def watch(record: Record, status: Status, summary: dict[str, Any]) -> None:
        nonlocal last
        now = time.monotonic()
        if now >= last + min(max(PLAIN_EVERY_S, (now - started) / 20), PLAIN_SLOWEST_S):
            last = now
            say(f"{duration(now - started)} {progress_line(record, status, summary)}")

    with showing_logs():
        yield watch


@contextlib.contextmanager
def _live() -> Iterator[Watcher]:
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    console, started = Console(stderr=True, highlight=False), time.monotonic()
    spinner = Spinner("dots", Text("starting"), style="green")

    def show(text: str) -> None:
        with contextlib.suppress(OSError):
            console.print(Text(printable(text)), soft_wrap=True)

    def watch(record: Record, status: Status, summary: dict[str, Any]) -> None:
        line = f"{duration(time.monotonic() - started)} {progress_line(record, status, summary)}"
        spinner.update(text=Text(printable(line), style="bold"))

    live = Live(
        spinner,
        console=console,
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with live, showing_logs(show):
        yield watch
