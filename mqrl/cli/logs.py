"""What a command that runs roles writes to standard error: text, or one JSON object a line."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from typer import Exit

from mqrl.cli.progress import showing_progress
from mqrl.cli.terminal import say, showing_logs
from mqrl.errors import BadInput, MqrlError, nearest
from mqrl.fleet.launch import Watcher
from mqrl.fleet.supervisor import Interrupted
from mqrl.run.record import Record
from mqrl.run.reports.status import Status

log = logging.getLogger(__name__)

FORMATS = ("text", "json")
PROGRESS_EVERY_S = 10.0

_PROGRESS = ("state", "version", "updates", "return_mean", "steps_per_s", "bottleneck", "steps", "lag")


@contextlib.contextmanager
def logging_as(log_format: str | None, *, progress: bool, quiet: bool = False) -> Iterator[Watcher | None]:
    level = logging.WARNING if quiet else logging.INFO
    if not _is_json(log_format):
        with showing_progress() if progress and not quiet else showing_logs(level=level) as watch:
            yield watch
        return
    with showing_logs(level=level):
        logging.getLogger("mqrl").handlers = [_JsonHandler()]
        yield _progress_lines() if progress and not quiet else None


@contextlib.contextmanager
def reporting_failure(log_format: str | None) -> Iterator[None]:
    """In a JSON log, a command's last words are JSON too."""
    if not _is_json(log_format):
        yield
        return
    try:
        yield
    except MqrlError as error:
        _write(time.time(), "error", {"role": "supervisor", "message": str(error)})
        raise Exit(error.exit_status) from None
    except Interrupted:
        _write(time.time(), "info", {"role": "supervisor", "message": "Stopped before anything had started."})
        raise Exit(0) from None


def _is_json(log_format: str | None) -> bool:
    name = (log_format or os.environ.get("MQRL_LOG_FORMAT") or "text").strip().lower()
    if name not in FORMATS:
        raise BadInput(f"--log-format or MQRL_LOG_FORMAT cannot be {name[:40]!r}. {nearest(name, FORMATS)}")
    return name == "json"


class _JsonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        fields = {"role": "supervisor", "message": self.format(record), **getattr(record, "fields", {})}
        _write(record.created, record.levelname.lower(), fields)


def _write(at: float, level: str, fields: dict[str, Any]) -> None:
    when = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
    say(json.dumps({"time": when, "level": level, **fields}))


def _progress_lines() -> Watcher:
    due = 0.0

    def watch(record: Record, status: Status, summary: dict[str, Any]) -> None:
        nonlocal due
        if status["updates"] and time.monotonic() >= due:
            due = time.monotonic() + PROGRESS_EVERY_S
            log.info("progress", extra={"fields": {key: status[key] for key in ("run", *_PROGRESS)}})

    return watch
