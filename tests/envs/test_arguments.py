"""New arguments reach each copy between two episodes, under every kind of batch."""

import contextlib

import numpy as np
import pytest

from mqrl.envs.make import make_batch
from mqrl.wire.multiagent import by_part
from tests.support.small_runs import small_config, small_run

ENVS = "tests.support.staged_envs"
KINDS = {
    "one process": ("Prize", {}, {}),
    "a method": ("Costly", {}, {}),
    "processes": ("Prize", {}, {"collector__vector": "process"}),
    "processes in lockstep": ("Costly", {}, {"collector__vector": "process", "staleness__lockstep": True}),
    **{f"vector, {mode}": ("vector", {"mode": mode}, {}) for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")},
    "two agents": ("Pair", {}, {}),
    "two agents in processes": ("Pair", {}, {"collector__vector": "process"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_open_episode_ends_as_it_began_and_only_new_ones_are_scored(kind):
    name, kwargs, settings = KINDS[kind]
    run = small_run(f"{ENVS}:{name}", "ppo", {**kwargs, "prize": 1.0}, collector__envs=3, **settings)
    before = [run.collect(steps=3) for _ in range(3)]
    run.envs().arguments.change({**kwargs, "prize": 2.0})
    after = [run.collect(steps=3)]
    while sum(np.count_nonzero(segment["episodes"][:, 1]) for segment in after) < 10:
        after.append(run.collect(steps=3))

    scored = np.concatenate([segment["episodes"] for segment in after])
    assert set(scored[scored[:, 1] > 0, 0]) == {2.0}
    assert {value for segment in after for value in segment.get("returns", scored[:0])[:, 1]} <= {2.0}
    trajectories = [by_part(s)["0"] if name == "Pair" else s for s in (*before, *after)]
    for column in range(trajectories[0]["valid"].shape[1]):
        seen = np.concatenate([t["obs.0"][:-1, column][t["valid"][:, column]] for t in trajectories])
        prize, left, changes = seen.T
        goes_on = left[:-1] > 1
        assert (left[1:][goes_on] == left[:-1][goes_on] - 1).all()  # no episode was cut
        assert (prize[1:][goes_on] == prize[:-1][goes_on]).all()
        assert (np.diff(prize) >= 0).all()
        assert (prize[-1], changes[-1]) == (2, name == "Costly")


def test_the_quick_episodes_that_end_first_after_a_change_are_not_taken_for_all():
    run = small_run(f"{ENVS}:Prize", "ppo", {"longest": 2}, collector__envs=64)
    run.collect()
    before = run.sampler().episodes
    run.envs().arguments.change({"longest": 40})
    episodes = np.concatenate([run.collect()["episodes"] for _ in range(8)])
    assert run.sampler().episodes - before == np.count_nonzero(episodes[:, 1])  # which recycling goes by
    first = episodes[episodes[:, 1] > 0, 1][:40]
    assert first.mean() == pytest.approx(21, abs=5)  # those that end first last about 10 steps


@pytest.mark.parametrize(
    ("name", "old", "new", "prize", "in_place"),
    [
        ("Costly", {"prize": 1.0}, {}, 9, True),  # the factory's default
        ("Lenient", {"prize": 1.0}, {}, 9, True),
        ("Costly", {"prize": 1.0, "longest": 3}, {"prize": 2.0, "longest": 3}, 2, True),
        ("Costly", {"prize": 1.0}, {"prize": 2.0, "longest": 3}, 2, False),  # its method lacks one
        ("Costly", {"longest": 3}, {"prize": 2.0}, 2, False),
    ],
)
def test_a_method_is_used_only_where_it_can_make_the_whole_change(name, old, new, prize, in_place):
    with contextlib.closing(make_batch(small_config(f"{ENVS}:{name}", "ppo", old), 1)) as envs:
        envs.reset(0)
        first = envs._envs[0]
        envs.arguments.change(new)
        (seen,), _ = envs.reset(0)
        assert (seen[0, 0], seen[0, 2], first.is_closed) == (prize, in_place, not in_place)


@pytest.mark.parametrize("vector", ["python", "native"])
def test_an_id_takes_a_new_time_limit(vector):
    run = small_run("CartPole-v1", "ppo", {"max_episode_steps": 7}, collector__vector=vector)
    assert set(run.collect()["episodes"][:, 1]) == {7}
    run.envs().arguments.change({"max_episode_steps": 3})
    assert {*run.collect()["episodes"][:, 1], *run.collect()["episodes"][:, 1]} == {0, 3}
