import math

import pytest

from mqrl.gateway.batcher import HURRY_S, SPARE_CLIENTS
from mqrl.gateway.protocol import HOLD_S
from tests.gateway.offline import OfflineGateway, closing, opening, stepping


def test_a_repeated_request_gets_the_same_answer_and_counts_once():
    gateway = OfflineGateway(action={"kind": "box", "shape": [3]}).grant()
    request = gateway.request(opening())
    opened = gateway.send(request)
    assert gateway.send(request, "another connection") == opened
    assert len(gateway.batcher.episodes.open) == 1
    for entry in (stepping, closing):
        request = gateway.request(entry(opened["envs"][0]["episode"], reward=2))
        assert gateway.send(request) == gateway.send(request) == gateway.send(request)
    [(_, arrays)] = gateway.segments()
    assert (arrays["valid"].sum(), arrays["episodes"].tolist()) == (2, [[4, 2]])


def test_a_used_seq_with_other_contents_is_refused():
    gateway = OfflineGateway().grant()
    gateway.ask(opening(), seq=5)
    assert [gateway.send(gateway.request(opening((1, 1)), seq=seq))["error"] for seq in (4, 5)] == [
        "bad_seq"
    ] * 2


def test_a_client_cannot_step_the_episode_of_another():
    gateway = OfflineGateway().grant()
    assert gateway.ask(stepping(gateway.open()), client="b")[0]["error"] == "unknown_episode"


def test_without_credit_a_request_is_held_then_told_busy_and_still_counts_once():
    gateway = OfflineGateway().grant(size=1)
    request = gateway.request(stepping(gateway.open(), reward=3))
    assert gateway.send(request) is None
    busy = gateway.wait(HOLD_S)
    assert (busy["error"], "waiting for a learner" in busy["message"]) == ("busy", True)
    assert gateway.wait(9) is None
    assert gateway.send(request) is None
    gateway.wait(HOLD_S)
    assert gateway.grant().wait(0) is None, "a REQ socket could not take a reply that it has not asked for"
    assert gateway.send(request)["envs"][0]["version"] == 2
    assert gateway.rewards() == [3]


def test_a_client_that_cannot_wait_gets_actions_that_are_not_recorded():
    gateway = OfflineGateway().grant(size=1)
    episode = gateway.open((0, 0))
    assert gateway.send(gateway.request(stepping(episode, (1, 0), 1), wait=False)) is None
    assert gateway.wait(HURRY_S)["envs"][0]["recorded"] is False
    assert gateway.ask(stepping(episode, (2, 0), 2), wait=False)[0]["recorded"] is False
    assert gateway.grant(newer=False).ask(stepping(episode, (3, 0), 4), wait=False)[0]["recorded"] is True
    gateway.ask(closing(episode, reward=8))
    [(_, arrays)] = gateway.segments()
    assert arrays["reward"][arrays["valid"]].tolist() == [1, 8]
    assert arrays["obs.0"][:, 0, 0].tolist()[:2] == [0, 1], "the first step bootstraps from what it led to"
    assert arrays["episodes"].tolist() == [[15, 4]]


def test_an_episode_that_does_not_train_needs_weights_but_no_credit_and_is_greedy():
    gateway = OfflineGateway()
    assert gateway.send(gateway.request(*[opening((1, 2), train=False)] * 20)) is None
    assert gateway.batcher.wanted_since == math.inf
    gateway.actors.follow(7, gateway.trainer.weights()["acting"])
    results = gateway.wait(0)["envs"]
    assert len({(r["action"], r["version"], r["recorded"]) for r in results}) == 1
    assert (results[0]["version"], results[0]["recorded"]) == (7, False)
    gateway.grant().ask(closing(results[0]["episode"]), closing(gateway.open(), reward=5))
    [(_, arrays)] = gateway.segments()
    assert (arrays["valid"].sum(), arrays["episodes"].tolist()) == (1, [[5, 1]])


def test_requests_of_several_clients_share_one_pass_of_the_network(monkeypatch):
    gateway, sizes = OfflineGateway().grant(), []
    act = gateway.actors.recording.act
    monkeypatch.setattr(
        gateway.actors.recording, "act", lambda *a, **k: sizes.append(len(a[2])) or act(*a, **k)
    )
    for client in "abc":
        gateway.batcher.accept((client,), gateway.request(opening(), opening(), client=client), 0)
    gateway.wait(0)
    assert (sizes, len(gateway.sent)) == ([6], 2)


def test_a_silent_episode_is_cut_and_not_terminated():
    gateway = OfflineGateway({"gateway.max_idle_s": 10}).grant()
    silent, talking = gateway.open((0, 0)), gateway.open(client="b")
    gateway.ask(stepping(silent, (1, 0), 5))
    gateway.wait(9)
    for _ in range(2):
        gateway.ask(stepping(talking), client="b")
    gateway.batcher.sweep(11)
    assert gateway.ask(stepping(silent))[0]["error"] == "unknown_episode"
    assert list(gateway.batcher.episodes.open) == [talking]
    [(_, arrays)] = gateway.segments()
    assert (arrays["terminated"].any(), len(arrays["episodes"])) == (False, 0)
    assert (arrays["reward"][arrays["truncated"]].tolist(), arrays["final.0"][0].tolist()[0]) == ([5, 1], 1)


def test_a_client_that_waits_for_credit_is_not_silent():
    gateway = OfflineGateway({"gateway.max_idle_s": 1}).grant(size=1)
    request = gateway.request(stepping(gateway.open()))
    for _ in range(10):
        gateway.send(request)
        gateway.batcher.sweep(gateway.now)
        assert gateway.wait(HOLD_S)["error"] == "busy"
    assert "action" in gateway.grant().send(request)["envs"][0]


def test_a_partial_episode_trains_but_its_return_is_not_counted():
    gateway = OfflineGateway({"env.info": ["speed"]}).grant()
    gateway.ask(closing(gateway.open(partial=True), info={"speed": 4, "other": "x"}))
    [(_, arrays)] = gateway.segments()
    assert (arrays["valid"].sum(), len(arrays["episodes"]), arrays["info"].tolist()) == (1, 0, [[4, 1]])


def test_open_episodes_are_bounded_for_each_client_and_in_all():
    gateway = OfflineGateway({"gateway.max_episodes": 3, "gateway.max_client_episodes": 2}).grant()
    first = gateway.ask(opening(), opening())[0]["episode"]
    assert "max_client_episodes = 2" in gateway.ask(opening())[0]["message"]
    taken, refused = gateway.ask(opening(), opening(), client="b")
    assert ("action" in taken, refused["error"]) == (True, "too_many_episodes")
    assert "action" in gateway.ask(closing(first), opening())[1]


def test_one_connection_gets_no_more_episodes_under_more_names_or_one_name_over_more_connections():
    gateway = OfflineGateway({"gateway.max_episodes": 8, "gateway.max_client_episodes": 2}).grant()

    def opened(client, connection):
        return gateway.send(gateway.request(opening(), client=client), connection)["envs"][0].get("episode")

    first, second, third = (opened(name, "one") for name in "abc")
    assert (bool(first), bool(second), third) == (True, True, None)
    assert [bool(opened("d", line)) for line in ("two", "three", "four")] == [True, True, False]
    gateway.send(gateway.request(closing(first), client="a"), "reconnected")
    assert opened("c", "one")


def test_a_connection_over_its_rate_is_told_so_and_others_are_served():
    gateway = OfflineGateway({"gateway.max_requests_per_s": 8}).grant()
    replies = [gateway.send(gateway.request(opening())) for _ in range(9)]
    assert [reply.get("error") for reply in replies] == [None] * 8 + ["too_fast"]
    assert replies[-1]["seq"] == 9
    assert gateway.open(client="b")
    gateway.wait(0.125)
    assert gateway.open()


def test_large_nonsense_soon_uses_up_a_connections_rate():
    gateway = OfflineGateway().grant()
    assert [gateway.send(bytes(600_000))["error"] for _ in range(3)] == [
        "bad_request",
        "bad_request",
        "too_fast",
    ]


@pytest.mark.parametrize("granted", [True, False])
def test_clients_that_come_and_go_leave_nothing_behind(granted):
    gateway = OfflineGateway({"gateway.max_episodes": 4})
    batcher = gateway.grant().batcher if granted else gateway.batcher
    for n in range(3 * SPARE_CLIENTS):
        gateway.send(gateway.request(opening(), client=str(n)), n)
        assert len(batcher._calls) <= 4 + SPARE_CLIENTS
    gateway.wait(HOLD_S)
    batcher.sweep(100)
    assert not any(
        [
            batcher._calls,
            batcher._paid_until,
            batcher.has_waiting,
            batcher.episodes.open,
            batcher.episodes.owned,
        ]
    )


def test_the_end_of_the_run_is_told_to_those_who_wait_and_those_who_come():
    gateway = OfflineGateway()
    gateway.send(gateway.request(opening()))
    gateway.batcher.finish()
    assert (
        gateway.wait(0)["error"]
        == gateway.send(gateway.request(opening(), client="b"))["error"]
        == "finished"
    )


def test_a_request_waits_for_others_only_among_clients_that_are_stepping_fast():
    gateway = OfflineGateway().grant()
    episodes = [gateway.open(client=f"c{n}") for n in range(8)]
    gateway.batcher.sweep(gateway.now)
    expected = []
    for n in range(4):
        gateway.batcher.accept((n,), gateway.request(stepping(episodes[n]), client=f"c{n}"), gateway.now)
        expected.append(gateway.batcher.expects_more)
    assert expected == [True, True, True, False]
    gateway.wait(1)
    gateway.batcher.sweep(gateway.now)
    gateway.batcher.accept((0,), gateway.request(stepping(episodes[0]), client="c0"), gateway.now)
    assert not gateway.batcher.expects_more
