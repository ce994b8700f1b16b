"""Reads what the trackers have, as {tag: [(env step, value), ...]} in the order of arrival."""

import gzip
import json
import struct
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

from mqrl.run.stored.events import read_events
from tests.support.servers import HOST


def curves(rows):
    found = defaultdict(list)
    for step, scalars in rows:
        for tag, value in scalars.items():
            found[tag].append((step, value))
    return dict(found)


def charted(objects):
    """What the store has, to compare with."""
    rows = [row for role in ("learner", "evaluator") for row in read_events(objects, role)]
    return curves((row["step"], {k: pytest.approx(v) for k, v in row["scalars"].items()}) for row in rows)


class InMlflow:
    """The only run of an experiment, by way of the server's REST API."""

    def __init__(self, server, experiment):
        self._api, self._experiment = f"{server.url}/api/2.0/mlflow", experiment

    @property
    def run(self):
        found = self._get("experiments/get-by-name", experiment_name=self._experiment)
        query = {"experiment_ids": [found.get("experiment", {}).get("experiment_id", "0")]}
        runs = requests.post(f"{self._api}/runs/search", json=query).json().get("runs", [])
        assert len(runs) <= 1
        return runs[0] if runs else {"data": {}}

    @property
    def status(self):
        return self.run["info"]["status"]

    def table(self, kind):
        return {entry["key"]: entry["value"] for entry in self.run["data"].get(kind, [])}

    def last_step(self, role="learner"):
        return int(self.table("tags").get(f"mqrl.sent.{role}", 0))

    def curves(self):
        run = self.run["info"]["run_id"]
        histories = {
            tag: self._get("metrics/get-history", run_id=run, metric_key=tag, max_results=25_000)["metrics"]
            for tag in self.table("metrics")
        }
        return {tag: [(int(m["step"]), m["value"]) for m in found] for tag, found in histories.items()}

    def _get(self, path, **query):
        return requests.get(f"{self._api}/{path}", params=query).json()


def wandb_curves(history):
    return curves((row["env_steps"], {k: v for k, v in row.items() if "/" in k}) for row in history)


def offline_run(folder):
    """The config and the history in the only offline run under a folder."""
    from wandb.proto.wandb_internal_pb2 import Record

    def table(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    config, history = {}, []
    for record in map(Record.FromString, _leveldb_records(file.read_bytes())):
        config |= table(record.config.update)
        history += [table(record.history.item)] if record.HasField("history") else []
    return config, history


def _leveldb_records(data):
    """The file is a LevelDB log, after a header of 7 bytes. A record may be split over blocks of 32 KiB."""
    at, record = 7, b""
    while at < len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""


class WandbImitation(ThreadingHTTPServer):
    """Answers as much of W&B's API as its real client needs to make and resume runs."""

    def __init__(self):
        super().__init__((HOST, 0), _WandbHandler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.runs = {}  # by id
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def graphql(self, query, variables):
        project = {"id": "1", "name": "docking", "entity": {"id": "1", "name": "team"}}
        if "upsertBucket" in query:
            run = self.runs.setdefault(
                variables.get("name") or variables["id"], {"history": [], "summary": "{}"}
            )
            run |= {key: value for key, value in variables.items() if value is not None}
            bucket = {"id": run["name"], "name": run["name"], "displayName": run["displayName"]}
            return {"upsertBucket": {"bucket": {**bucket, "project": project}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            bucket = run and {
                "id": run["name"], "name": run["name"], "config": run["config"],
                "summaryMetrics": run["summary"],
                "historyLineCount": len(run["history"]), "historyTail": json.dumps(run["history"][-1:]),
                "eventsLineCount": 0, "eventsTail": "[]", "logLineCount": 0, "wandbConfig": '{"t": 1}',
            }  # fmt: skip
            return {"model": {**project, "bucket": bucket}}
        return {
            "viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"},
            "serverInfo": {"features": []},
        }

    def stream(self, name, files):
        run = self.runs[name]
        if lines := files.get("wandb-history.jsonl"):
            run["history"][lines["offset"] :] = lines["content"]
        if lines := files.get("wandb-summary.json"):
            run["summary"] = lines["content"][-1]
        return {}


class _WandbHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(data) if self.headers["Content-Encoding"] == "gzip" else data)
        if self.path.endswith("/file_stream"):
            reply = self.server.stream(self.path.split("/")[-2], body.get("files", {}))
        else:
            reply = {"data": self.server.graphql(body["query"], body.get("variables") or {})}
        self._answer(reply)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self._answer({})

    def _answer(self, reply):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass
