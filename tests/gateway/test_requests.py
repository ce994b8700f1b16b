import copy
import json
import math
import random
import re

import msgpack
import numpy as np
import pytest

from tests.gateway.offline import MIXED, MIXED_OBS, OfflineGateway, closing, opening, stepping
from tests.gateway.simulator import CHECKOUT

PAGE = CHECKOUT / "docs" / "gateway.md"
TWO_CHOICES = {"kind": "multi_discrete", "nvec": [2, 3]}
CODES = {
    "bad_request", "bad_version", "bad_seq", "too_large", "bad_shape", "not_finite", "out_of_range",
    "empty_mask", "unknown_episode", "too_many_episodes",
}  # fmt: skip


@pytest.fixture
def gateway():
    return OfflineGateway({"env.masked": True, "env.info": ["speed"]}, MIXED, TWO_CHOICES).grant()


def binary(values, dtype):
    array = np.array(values, dtype)
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


@pytest.mark.parametrize(
    "change",
    [
        {"grid": [1.0, 2, 3, 4, 5, 6]},
        {"grid": binary([[1, 2, 3], [4, 5, 6]], "float64"), "pixels": binary([0, 7, 255], "uint8")},
        {"grid": binary([1, 2, 3, 4, 5, 6], "int16"), "pixels": binary([0, 7, 255], "float32")},
        {"level": 2.0, "parts": [[False, True], [0.5]]},
        {"level": [2], "parts": [binary([0, 1], "bool"), binary(0.5, "float16")]},
    ],
)
def test_every_form_of_an_observation_gives_the_same_arrays(gateway, change):
    obs = dict(reversed((MIXED_OBS | change).items()))
    gateway.ask(closing(gateway.open(obs), None))
    [(_, arrays)] = gateway.segments()
    found = [arrays[f"obs.{n}"][0, 0].tolist() for n in range(5)]
    assert found == [[[1, 2, 3], [4, 5, 6]], 2, [0, 1], 0.5, [0, 7, 255]]


@pytest.mark.parametrize(
    ("obs", "fields", "code", "words"),
    [
        ({"grid": [[1, 2], [3, 4], [5, 6]]}, {}, "bad_shape", "obs.grid has shape [3, 2], and needs [2, 3]"),
        ({"grid": [[1, 2, 3], [4, 5]]}, {}, "bad_shape", "unequal"),
        ({"grid": 1}, {}, "bad_shape", "obs.grid has shape []"),
        ({"grid": binary(np.zeros((3, 2)), "float32")}, {}, "bad_shape", "[3, 2]"),
        ({"grid": binary(np.zeros(6), "float32") | {"data": b"1"}}, {}, "bad_shape", "needs 24"),
        ({"grid": binary(np.zeros(6), "complex64")}, {}, "bad_request", "complex64"),
        ({"grid": [1, 2, 3, 4, 5, "6"]}, {}, "bad_request", "'6' where a number belongs"),
        ({"grid": [1, 2, 3, 4, 5, math.nan]}, {}, "not_finite", "obs.grid has nan"),
        ({"grid": [1, 2, 3, 4, 5, 1e39]}, {}, "not_finite", "1e+39"),
        ({"grid": binary([0] * 5 + [math.inf], "float32")}, {}, "not_finite", "inf"),
        ({"level": 0}, {}, "out_of_range", "obs.level has 0"),
        ({"level": 1.5}, {}, "out_of_range", "1.5"),
        ({"pixels": [0, 0, 256]}, {}, "out_of_range", "256"),
        ({"parts": [[0, 2], 0]}, {}, "out_of_range", "obs.parts.0 has 2"),
        ({"parts": [[0, 1]]}, {}, "bad_shape", "obs.parts should be an array of 2"),
        ({"extra": 1}, {}, "bad_shape", "just the keys"),
        ({}, {"reward": math.inf}, "not_finite", "reward"),
        ({}, {"reward": math.nan}, "not_finite", "reward"),
        ({}, {"reward": None}, "bad_request", "reward should be a number, not nil"),
        ({}, {"mask": [1, 1, 1]}, "bad_shape", "mask has shape [3], and needs [5]"),
        ({}, {"mask": [1, 1, 0, 0, 0]}, "empty_mask", "no option"),
        ({}, {"mask": [1, 1, 2, 0, 0]}, "out_of_range", "mask has 2"),
        ({}, {"episode": 5}, "unknown_episode", "no episode 5"),
        ({}, {"op": "reset"}, "bad_request", "open, step or close"),
        ({}, {"op": "close"}, "bad_request", "terminated or truncated"),
        ({}, {"op": "close", "end": "truncated", "obs": None}, "bad_request", "obs is missing"),
        ({}, {"done": True}, "bad_request", "no key 'done'"),
    ],
)
def test_a_wrong_entry_is_named_and_costs_neither_its_episode_nor_its_neighbour(
    gateway, obs, fields, code, words
):
    first, second = gateway.open(MIXED_OBS), gateway.open(MIXED_OBS)
    wrong, right = gateway.ask(stepping(first, MIXED_OBS | obs, 9) | fields, stepping(second, MIXED_OBS, 2))
    assert wrong["error"] == code
    assert words in wrong["message"]
    assert right["episode"] == second
    assert "action" in gateway.ask(stepping(first, MIXED_OBS, 1))[0]
    assert gateway.rewards() == [1, 2]


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ({"v": 2}, "bad_version", "speaks version 1"),
        ({"v": True}, "bad_version", "v is true"),
        ({"client": "x" * 65}, "bad_request", "1 to 64"),
        ({"envs": {}}, "bad_request", "envs should be an array"),
        ({"wait": 0}, "bad_request", "true or false"),
        ({"env": []}, "bad_request", "no key 'env'"),
        ({"envs": [0] * 1025}, "too_large", "1025 entries"),
        ({"envs": [bytes(10**6)]}, "too_large", "gateway.max_request_mb = 1"),
    ],
)
def test_a_wrong_request_is_named_in_a_reply_with_its_seq(gateway, change, code, words):
    reply = gateway.send(msgpack.packb({"v": 1, "seq": 7, "client": "a", "envs": []} | change))
    assert (reply["v"], reply["seq"], reply["error"]) == (1, 7, code)
    assert words in reply["message"]


@pytest.mark.parametrize(
    "message", [b"", b'{"v": 1}', b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x01"]
)
def test_what_is_not_a_msgpack_map_is_a_bad_request(gateway, message):
    reply = gateway.send(message)
    assert (reply["seq"], reply["error"]) == (None, "bad_request")


def test_an_episode_may_end_with_an_empty_mask_but_not_appear_twice_in_a_request(gateway):
    episode = gateway.open(MIXED_OBS)
    assert "twice" in gateway.ask(stepping(episode, MIXED_OBS), stepping(episode, MIXED_OBS))[1]["message"]
    assert gateway.ask(closing(episode, MIXED_OBS, end="truncated", mask=[0] * 5)) == [{"episode": episode}]
    assert gateway.rewards() == [1, 1]


def test_a_mask_is_refused_on_a_run_without_masks():
    assert "env.masked" in OfflineGateway().grant().ask(opening(mask=[1, 1, 1]))[0]["message"]


def test_an_empty_request_gets_the_spaces_and_limits(gateway):
    reply = gateway.send(gateway.request())
    assert reply["action"] == {
        "kind": "multi_discrete",
        "shape": [2],
        "dtype": "int64",
        "low": 0,
        "high": [1, 2],
    }
    assert (reply["masked"], reply["limits"]["max_episodes"]) == (True, 4096)


def deep(levels):
    return [deep(levels - 1)] if levels else 0


ODD = [
    None, True, 0, -1, 2**64 - 1, -(2**63), 0.5, 3e38, 1e308, math.nan, -math.inf, "", "open", "close",
    "truncated", "\x1b[2J" * 99, b"", b"\xff" * 24, [], {}, [[]] * 6, [None] * 5, [2**64 - 1, -1, 0],
    deep(400), {1: 2}, {"dtype": "bool", "shape": [5], "data": b"\1\7\1\0\0"},
    {"dtype": "uint8", "shape": [[]], "data": b""}, msgpack.ExtType(3, b"x"), msgpack.Timestamp(1),
]  # fmt: skip


def places(value):
    for key in (
        list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    ):
        yield value, key
        yield from places(value[key])


def mutated(request, draw):
    request = copy.deepcopy(request)
    for owner, key in draw.sample(list(places(request)), draw.choice([0, 1, 1, 2])):
        if isinstance(owner, dict) and draw.random() < 0.2:
            del owner[key]
        else:
            owner[key] = draw.choice(ODD)
    message = bytearray(msgpack.packb(request))
    for _ in range(draw.choice([0, 0, 0, 1, 3])):
        at = draw.randrange(len(message))
        message[at : at + draw.choice([0, 1, 1, 4])] = draw.randbytes(draw.choice([0, 1, 1, 4]))
    return bytes(message)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("seed", [0, 1])
def test_fuzzed_requests_each_get_one_reply_and_spoil_nothing(gateway, seed):
    draw, codes, own, rewards = random.Random(seed), set(), [], []
    bystander = gateway.open(MIXED_OBS, client="b")
    for n in range(4000):
        obs = MIXED_OBS | draw.choice([{}, {"grid": binary(np.ones(6), "float32")}])
        mask, episode = [1, 0, 0, 1, 1], own[-1] if own else 0
        entry = draw.choice(
            [stepping(episode, obs, 0, info={"speed": 1}), closing(episode, obs, 0, "truncated")]
        )
        request = {"v": 1, "seq": n, "client": f"c{n // 20}", "envs": [entry, opening(obs, mask=mask)]}
        reply = gateway.send(mutated(request, draw), n)
        assert not gateway.sent
        results = reply.get("envs", [reply])
        codes |= {result["error"] for result in results if "error" in result}
        own += [result["episode"] for result in results if "action" in result]
        assert all(len(result.get("message", "")) < 400 for result in results)
        if n % 50 == 0:
            assert "action" in gateway.ask(stepping(bystander, MIXED_OBS, 0.125), client="b")[0]
            rewards += gateway.rewards()  # which checks each segment as the learner does
    assert rewards.count(0.125) == 80 < len(rewards) / 4
    assert CODES >= codes >= CODES - {"too_large", "too_many_episodes", "empty_mask"}


def test_the_protocols_page_lists_every_error_code():
    listed = re.findall(r"^\| `(\w+)` \|", PAGE.read_text().partition("## Errors")[2], re.MULTILINE)
    assert set(listed) == CODES | {"busy", "too_fast", "finished"}


def test_the_exchange_on_the_protocols_page_is_what_a_gateway_does():
    gateway = OfflineGateway(observation={"kind": "box", "shape": [4]}).grant()
    lines = re.findall(r"^[<>] (.*)", PAGE.read_text(), re.MULTILINE)
    assert len(lines) == 6
    episode = 0
    for request, shown in zip(lines[::2], map(json.loads, lines[1::2]), strict=True):
        reply = gateway.send(msgpack.packb(json.loads(request.replace("77", str(episode)))))
        assert (reply.keys(), reply["envs"][0].keys()) == (shown.keys(), shown["envs"][0].keys())
        episode = reply["envs"][0]["episode"]
    assert gateway.rewards() == [0, 1]
