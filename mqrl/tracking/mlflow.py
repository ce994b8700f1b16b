"""A run in MLflow. It is found again by a tag, and its metrics' steps are env steps."""

import os
import posixpath
import re
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mqrl.config.sections import MlflowSettings
from mqrl.config.tables import flatten
from mqrl.run.stored.events import Row, as_text
from mqrl.tracking.loop import RunState

# MLflow reads some of these as it is imported. Its own retries would hide an outage for minutes.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")

from mlflow import MlflowClient, MlflowException, get_tracking_uri
from mlflow.entities import Metric, Param, RunTag

IDENTITY, SENT, CHANGED = "mqrl.id", "mqrl.sent.", "changed."  # a tag, and two prefixes of tags
MAX_NAME, MAX_VALUE = 240, 6000  # characters; a name leaves room for a prefix
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "running": "FAILED"}


class MlflowTracker:
    """A `Tracker`. It makes the experiment and the run if they do not exist."""

    def __init__(self, settings: MlflowSettings, name: str, identity: str) -> None:
        if (uri := settings.uri or get_tracking_uri()).startswith("sqlite:///"):
            _create_database(uri)
        self._client = client = MlflowClient(uri)
        experiment = self._experiment_id(settings.experiment)
        found = client.search_runs([experiment], f"tags.`{IDENTITY}` = '{identity}'", order_by=["start_time"])
        run = found[0] if found else client.create_run(experiment, tags={IDENTITY: identity}, run_name=name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        page = f"{uri.rstrip('/')}/#/experiments/{experiment}/runs/{self._id}"
        self.place = page if uri.startswith("http") else uri
        self.sent = {k.removeprefix(SENT): int(v) for k, v in run.data.tags.items() if k.startswith(SENT)}
        # Rows go in several requests, so a process that was killed may have come further than its tag.
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}

    def configure(self, table: dict[str, Any]) -> None:
        """Logs the settings as parameters. Those cannot change, so a later value goes in a tag."""
        had = self._client.get_run(self._id).data
        now = {_as_name(key): as_text(value)[:MAX_VALUE] for key, value in flatten(table).items()}
        params = [Param(key, text) for key, text in now.items() if key not in had.params]
        later = {CHANGED + key: (first, now.get(key, "null")) for key, first in had.params.items()}
        tags = [RunTag(tag, text) for tag, (first, text) in later.items() if text != had.tags.get(tag, first)]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

    def send(self, role: str, rows: Sequence[Row]) -> None:
        metrics = [
            Metric(name, value, int(1000 * row["time"]), row["step"])
            for row in rows
            for tag, value in row["scalars"].items()
            if row["step"] > self._last_steps.get(name := _as_name(tag), -1)
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, SENT + role, rows[-1]["step"], synchronous=True)

    def close(self, state: RunState) -> None:
        self._client.set_terminated(self._id, _STATUSES[state])

    def _experiment_id(self, name: str) -> str:
        if not (found := self._client.get_experiment_by_name(name)):
            try:
                return self._client.create_experiment(name)
            except MlflowException:  # another run may have made it just now
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        return str(found.experiment_id)


open_tracker = MlflowTracker


def _create_database(uri: str) -> None:
    """Makes a local database if there is none. A kill while MLflow does so in place would spoil it."""
    from sqlalchemy import make_url

    url = make_url(uri)
    if not (file := Path(str(url.database))).exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mlflow-", dir=file.parent) as folder:
            draft = Path(folder, "draft.db")
            MlflowClient(str(url.set(database=str(draft)))).get_experiment("0")
            if not file.exists():  # another run may have been quicker
                draft.rename(file)


def _as_name(text: str) -> str:
    """Returns a name that MLflow takes. One that had to change gets a checksum, which keeps it distinct."""
    name = re.sub(r"[^/\w.\- :]", "_", text)[: MAX_NAME - 9]
    if posixpath.normpath(name) != name or name.startswith((".", "/")):
        name = re.sub(r"[./]", "_", name)
    return name if name == text else f"{name}-{zlib.crc32(text.encode()):08x}"
