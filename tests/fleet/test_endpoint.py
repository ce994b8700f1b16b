import json
import queue
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import pytest

from mqrl.broker.registry import Member
from mqrl.errors import BadInput, Unavailable
from mqrl.fleet import endpoint
from mqrl.fleet.endpoint import Endpoint, Source, parse_address
from mqrl.run.reports import metrics
from mqrl.run.reports.status import read_status_and_summary
from tests.support.rig import BATCH, rigs
from tests.support.scraping import get, scrape
from tests.support.servers import wait_until


@dataclass
class Supervisor:
    living: dict
    stopping: bool = False
    restarts: dict = field(default_factory=dict)
    last_tick_at: float = field(default_factory=time.monotonic)

    def living_by_role(self):
        return self.living


@pytest.fixture
def rig(redis_url, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(endpoint, "FRESH_S", 0)
    with rigs(tmp_path_factory, monkeypatch) as make:
        yield make(redis_url)


@pytest.fixture
def serve(rig):
    with ExitStack() as stack:

        def start(supervisor, scale=lambda: None, read=None, best=lambda: None):
            server = stack.enter_context(Endpoint("0", supervisor))
            read = read or (lambda: read_status_and_summary(rig.objects, rig.record, rig.broker))
            server.source = Source("rig", rig.broker, read, scale, best)
            return server.url

        yield start


def test_the_metrics_give_the_ledger_that_status_gives(rig, serve):
    url = serve(Supervisor({"learner": [rig.learner().id]}, restarts={"learner": 2}))
    sender = rig.sender()
    sender.train(3)
    sender.send()
    status = rig.wait_for(updates=3, queued=BATCH // 2)
    seen = scrape(url)
    assert seen["mqrl_produced_steps"] == status["steps"]["produced"] == 3.5 * BATCH
    assert seen["mqrl_steps"] == {
        "consumed": 3 * BATCH, "dropped": 0, "quarantined": 0, "queued": BATCH / 2, "lost": 0
    }  # fmt: skip
    assert (seen["mqrl_updates"], seen["mqrl_state"]["running"], seen["mqrl_queue_segments"]) == (3, 1, 1)
    assert (seen["mqrl_workers"]["collector"], seen["mqrl_restarts_total"]) == (1, {"learner": 2})
    assert "mqrl_return_mean" not in seen, "no episode has ended, and 0 would be a return"


def test_only_the_supervisor_of_the_leading_learner_reports_the_run(rig, serve):
    first, sender = rig.learner(), rig.sender()
    sender.train(1)
    standby = rig.learner()
    fleets = [{"learner": [first.id]}, {"learner": [standby.id]}, {"collector": [sender.id]}]
    urls = [serve(Supervisor(living)) for living in fleets]

    def reporters():
        return [("mqrl_steps" in seen, seen["mqrl_leading"]) for seen in map(scrape, urls)]

    assert reporters() == [(True, 1), (False, 0), (False, 0)]
    assert scrape(urls[2]).keys() == metrics.OF_A_SUPERVISOR.keys()
    first.stop()
    wait_until(lambda: reporters() == [(False, 0), (True, 1), (False, 0)])


def test_a_thousand_workers_add_no_series_whatever_they_say(rig, serve):
    url = serve(Supervisor({"learner": [rig.learner().id]}))
    rig.sender().train(1)
    Member(rig.broker, "first").beat({"role": "collector", "rate": 5.0})

    def series():
        return [line.rpartition(" ")[0] for line in get(f"{url}/metrics")[1].splitlines()]

    few = series()
    for n in range(1000):
        role = "collector" if n % 2 else f'role"{n}\n'
        about = {"role": role, "state": f"state {n}", "host": f"host{n}", "rate": 1.0 + n, "waiting": 1e308}
        Member(rig.broker, f"worker{n}").beat({**about, "problem": "down" if n < 10 else None})
    assert series() == few
    seen = scrape(url)
    assert (seen["mqrl_workers"]["collector"], seen["mqrl_workers"]["other"]) == (502, 500)
    assert seen["mqrl_failing_workers"]["collector"] == 5
    assert 0 <= seen["mqrl_collector_waiting_ratio"] <= 1


def test_scrapers_share_one_reading_of_the_run(rig, serve, monkeypatch):
    readings = []

    def read():
        readings.append(read_status_and_summary(rig.objects, rig.record, rig.broker))
        return readings[-1]

    monkeypatch.setattr(endpoint, "FRESH_S", 600)
    url = serve(Supervisor({"learner": [rig.learner().id]}), read=read)
    rig.sender().train(1)
    assert [scrape(url)["mqrl_updates"] for _ in range(5)] == [1] * 5
    assert len(readings) == 1


def test_the_best_score_follows_the_store_and_no_scrape_waits_for_it(rig, serve, monkeypatch):
    answers = queue.SimpleQueue()

    def best():
        if isinstance(answer := answers.get(), Exception):
            raise answer
        return answer

    monkeypatch.setattr(endpoint, "BEST_FRESH_S", 0)
    url = serve(Supervisor({"learner": [rig.learner().id]}), best=best)
    rig.sender().train(1)
    assert {"mqrl_updates", "mqrl_best_return"} & scrape(url).keys() == {"mqrl_updates"}
    answers.put(7.0)
    answers.put(Unavailable("The store is down."))
    wait_until(lambda: scrape(url).get("mqrl_best_return") == 7 and answers.empty())
    assert scrape(url)["mqrl_best_return"] == 7
    answers.put(9.0)
    wait_until(lambda: scrape(url)["mqrl_best_return"] == 9)


def test_a_role_that_waits_for_its_run_is_healthy_and_not_ready():
    with Endpoint("0", Supervisor({})) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert get(f"{server.url}/healthz") == (200, "ok\n")
        assert get(f"{server.url}/readyz") == (503, "It is waiting for its run.\n")
        assert get(f"{server.url}/metrics") == (200, "")
        assert get(f"{server.url}/") == (404, "The pages are /metrics, /healthz, /readyz, /scale.\n")


def test_it_is_ready_from_when_a_worker_has_joined_until_it_stops(rig, serve):
    supervisor = Supervisor({"collector": []})
    ready = f"{serve(supervisor)}/readyz"
    assert get(ready) == (503, "No collector of this supervisor has joined the run yet.\n")
    supervisor.living = {"collector": ["importing"]}
    assert get(ready)[0] == 503
    supervisor.living = {"collector": ["importing", rig.sender().id]}
    assert get(ready)[0] == 200
    supervisor.stopping = True
    assert get(ready) == (503, "It is stopping.\n")


def test_an_outage_of_redis_shows_in_readiness_and_metrics_but_not_in_health(rig, serve, redis_server):
    url = serve(Supervisor({"collector": [rig.sender().id]}))
    assert scrape(url)["mqrl_redis_up"] == 1
    redis_server.kill()
    status, text = get(f"{url}/readyz")
    assert (status, "Cannot use Redis" in text) == (503, True)
    assert (get(f"{url}/healthz")[0], scrape(url)["mqrl_redis_up"]) == (200, 0)


def test_a_stuck_supervisor_is_unhealthy(serve):
    status, text = get(serve(Supervisor({}, last_tick_at=time.monotonic() - 100)) + "/healthz")
    assert (status, "stuck" in text) == (503, True)


def test_scale_gives_the_count_and_fails_where_there_is_none(serve):
    status, text = get(
        serve(Supervisor({}), lambda: {"collectors": 7, "reason": "Hungry.", "override": None}) + "/scale"
    )
    assert (status, json.loads(text)) == (200, {"collectors": 7, "reason": "Hungry."})
    status, text = get(serve(Supervisor({})) + "/scale")
    assert (status, "mqrl autoscaler" in text) == (503, True)


def test_silent_and_garbled_clients_hold_nobody_up(capsys):
    with Endpoint("0", Supervisor({})) as server:
        address = ("127.0.0.1", urlsplit(server.url).port)
        with socket.create_connection(address):
            for _ in range(2 * endpoint.MAX_CLIENTS):
                with socket.create_connection(address) as garbled:
                    garbled.sendall(b"\xff\x00 nonsense\r\n\r\n")
                    assert garbled.recv(100)
            assert get(f"{server.url}/healthz")[0] == 200
    assert capsys.readouterr().err == ""


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(BadInput, match=f"Cannot serve HTTP at {port}: Address already in use"):
            Endpoint(str(port), Supervisor({}))


@pytest.mark.parametrize(
    ("text", "address"),
    [("9100", ("127.0.0.1", 9100)), (" 0.0.0.0:80 ", ("0.0.0.0", 80)), ("[::1]:9", ("::1", 9))],
)
def test_an_address_is_loopback_unless_it_names_a_host(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize("text", ["", ":9100", "host", "65536", "-1", "http://host:1", "::1:9", "\u0669"])
def test_any_other_address_is_refused(text):
    with pytest.raises(BadInput, match="PORT or HOST:PORT"):
        parse_address(text)
