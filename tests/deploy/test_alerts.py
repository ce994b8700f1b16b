"""A real Prometheus scrapes runs that each have one fault, and must raise that fault's alert and no other."""

import itertools
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from mqrl.run.reports import metrics
from tests.deploy.monitoring import ALERTS, MONITORING, QUERIES, Prometheus
from tests.support.scraping import get
from tests.support.servers import HOST, _Server, find_program, wait_until

pytestmark = pytest.mark.slow


def healthy(n):
    """A replay run at its nth scrape. It lost and refused steps long ago, and drops a few all the time."""
    steps = {"consumed": 950 * n, "dropped": 50 * n, "quarantined": 8, "queued": 0, "lost": 8}
    status = {
        "state": "running", "bottleneck": "learner", "version": n, "updates": n, "episodes": n,
        "return_mean": 9.0, "steps_per_s": 1000.0, "scale": {"collectors": 1},
        "copies": 16, "busy_copies": 8.0,
        "steps": {"produced": 1000 * n + 16, **steps},
        "queue": {"segments": 0, "bytes": 0}, "lag": {"p50": 1, "p95": 1, "max": 2},
        "replay": {"replay_steps": n, "gradient_steps": n},
        "workers": [{"role": "collector", "rate": 9.0, "waiting": 0.5, "problem": None}],
    }  # fmt: skip
    return own() | metrics.run_values(status, {"waiting": 0.0}) | {"mqrl_best_return": 9.0}


def own(restarts=1, redis_up=True, leading=True):
    return metrics.supervisor_values(
        {"learner": ["a"]}, {"learner": restarts}, redis_up=redis_up, leading=leading
    )


def with_fate(n, **fates):
    return healthy(n) | {"mqrl_steps": healthy(n)["mqrl_steps"] | fates}


RUNS = {
    "healthy": (healthy, []),
    "paused": (lambda n: healthy(1) | {"mqrl_state": {"running": 0, "paused": 1}}, []),
    "no-learner": (lambda n: own(leading=False), ["MqrlNoLearner"]),
    "no-redis": (lambda n: own(redis_up=False, leading=False), ["MqrlNoLearner", "MqrlRedisUnreachable"]),
    "stalled": (lambda n: healthy(1), ["MqrlStalled"]),
    "failing": (lambda n: healthy(n) | {"mqrl_failing_workers": {"collector": 1}}, ["MqrlWorkersFailing"]),
    "restarting": (lambda n: healthy(n) | own(restarts=2 * n), ["MqrlRestartLoop"]),
    "losing": (lambda n: with_fate(n, lost=n), ["MqrlStepsLost"]),
    "refusing": (lambda n: with_fate(n, quarantined=n), ["MqrlStepsQuarantined"]),
    "dropping": (lambda n: with_fate(n, dropped=300 * n), ["MqrlStepsDropped"]),
    "gone": (lambda n: healthy(n) if n < 3 else {}, ["MqrlRunGone"]),
}


class Server(_Server):
    def _command(self):
        flags = [f"--config.file={self.folder}/prometheus.yml", f"--web.listen-address={HOST}:{self.port}"]
        return [find_program("prometheus"), *flags]

    def _answers(self):
        return get(f"http://{HOST}:{self.port}/-/ready")[0] == 200


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    scrapes = defaultdict(lambda: itertools.count(1))

    class Runs(BaseHTTPRequestHandler):
        def do_GET(self):
            run = self.path[1:]
            self.send_response(200)
            self.send_header("Content-Type", metrics.CONTENT_TYPE)
            self.end_headers()
            self.wfile.write(metrics.exposition(run, RUNS[run][0](next(scrapes[run]))))

        def log_message(self, *_):
            pass

    folder = tmp_path_factory.mktemp("prometheus")
    with HTTPServer((HOST, 0), Runs) as runs:
        targets = [{"targets": [f"{HOST}:{runs.server_port}"]}]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yml")],
            "scrape_configs": [
                {"job_name": run, "metrics_path": f"/{run}", "static_configs": targets} for run in RUNS
            ],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        threading.Thread(target=runs.serve_forever, daemon=True).start()
        try:
            with Server(folder) as server:
                yield Prometheus(lambda path: get(f"http://{HOST}:{server.port}{path}"))
        finally:
            runs.shutdown()


def test_each_fault_raises_its_own_alert_and_a_healthy_run_none(prometheus):
    expected = sorted((run, alert) for run, (_, alerts) in RUNS.items() for alert in alerts)
    assert {alert for _, alert in expected} == set(ALERTS)

    def raised():
        return sorted((alert["labels"]["run"], alert["labels"]["alertname"]) for alert in prometheus.alerts())

    try:
        wait_until(lambda: raised() == expected, 90)
    except TimeoutError:
        assert raised() == expected
    for alert in prometheus.alerts():
        assert f"run {alert['labels']['run']}" in alert["annotations"]["summary"]


def test_every_query_of_the_dashboard_has_an_answer_for_its_run_alone(prometheus):
    wait_until(lambda: not prometheus.empty_queries("healthy"), 90, "an answer to every query")
    assert prometheus.empty_queries("unknown") == QUERIES
