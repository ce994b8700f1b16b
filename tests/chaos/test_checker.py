from dataclasses import replace

import pytest

from tests.chaos.checker import Evidence, judge, judge_replay
from tests.chaos.witness import Publication, Span, Witness
from tests.support.servers import RedisServer, find_server

A1, A2, A3, B1, B2 = Span(1, 0, 8), Span(1, 8, 16), Span(1, 16, 20), Span(2, 0, 8), Span(2, 8, 11)


def ledger(**steps):
    steps = dict.fromkeys(("consumed", "dropped", "quarantined", "queued", "lost"), 0) | steps
    return {"produced": sum(steps.values()), **steps}


def versions(*pairs):
    return [Publication(number, 0, weights, 0.0) for number, weights in pairs]


SOUND = Evidence([A1, B1, A2, B2, A3], [A1, B1, A2, B2], set(), {}, [], ledger(consumed=27, queued=4))


def test_the_unread_end_of_the_log_is_queued_and_not_missing():
    assert judge(SOUND).problems == []


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"trained": [A1, B1, A1, A2, B2], "ledger": ledger(consumed=35, queued=4)}, "counted twice"),
        ({"trained": [A1, A2, B2], "ledger": ledger(consumed=19, queued=4, lost=8)}, "no excuse"),
        ({"accepted": [A1, B1, B2, A3]}, "never accepted"),
        ({"ledger": ledger(consumed=19, dropped=0, queued=4)}, "19 steps consumed, not 27"),
        ({"ledger": {**SOUND.ledger, "produced": 32}}, "does not balance"),
        ({"published": versions((1, b"a"), (1000, b"b"), (2, b"c"))}, "did not rise: [(1000, 2)]"),
        ({"published": versions((1, b"a"), (1, b"a"), (1, b"b"))}, "did not rise: [(1, 1)]"),
    ],
)
def test_each_kind_of_wrong_is_named(change, problem):
    [found] = judge(replace(SOUND, **change)).problems
    assert problem in found


@pytest.mark.parametrize(
    ("told", "lost", "passes"), [({}, 0, False), ({}, 8, True), ({2: 11}, 8, False), ({2: 11}, 11, True)]
)
def test_a_loss_may_go_uncounted_only_if_no_word_of_it_survived(told, lost, passes):
    counts = ledger(consumed=20, lost=lost)
    evidence = replace(SOUND, trained=[A1, B1, A3], excused={A2, B2}, told=told, ledger=counts)

    assert (judge(evidence).problems == []) == passes


@pytest.mark.parametrize(
    ("remembered", "problems"),
    [
        ([0, 1], []),
        ([0], ["1 steps neither in the replay nor held: [(1, 1)]"]),
        ([0, 1, 1, 2], ["2 steps kept twice: [(1, 1), (1, 2)]"]),
        ([0, 1, 4], ["1 steps kept that Redis never accepted: [(1, 4)]"]),
    ],
)
def test_each_accepted_step_must_be_in_the_replay_or_held_exactly_once(remembered, problems):
    accepted = [Span(1, 0, 2), Span(1, 2, 4)]

    assert judge_replay(accepted, [(1, step) for step in remembered], accepted[1:]) == problems


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["redis", "valkey"])
def test_the_witness_agrees_with_the_server_through_a_trim_a_failover_and_a_wipe(tmp_path, kind):
    def push(span):
        return server.client().xadd(
            "in:stream", {"sender": span.sender, "steps": span.steps, "end": span.end}
        )

    with RedisServer(tmp_path, find_server(kind), persist=True) as server:
        witness = Witness(tmp_path)
        push(A1)
        server.client().xtrim("in:stream", minid=push(A2), approximate=False)
        witness.follow()
        push(A3)
        server.kill()
        assert witness.roll_back(3600) == {A3}
        server.start()
        push(B1)
        assert [entry[b"end"] for _, entry in server.client().xrange("in:stream")] == [b"16", b"8"]
        server.kill()
        assert witness.forget() == {A2, B1}
        assert list(witness.accepted) == [A1, A2, A3, B1]
