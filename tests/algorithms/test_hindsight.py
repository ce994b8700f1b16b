"""Relabelled steps, from the environment to the replay, against a slow and obvious version."""

import itertools
import os
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from mqrl.acting.priorities import first_priorities
from mqrl.envs.relabelling import future_spans
from mqrl.errors import Corrupt
from mqrl.wire.tensors import under
from mqrl.wire.trajectory import HINDSIGHT
from tests.learner.ranks.test_shards import Shards
from tests.support import goal_envs
from tests.support.goal_envs import CRASH, LENGTH, WALL, cost_of
from tests.support.parts import step_rows
from tests.support.scheduling import slow_except
from tests.support.small_runs import assert_same_tensors, run_with_defaults, small_run, steps_of

ENVS = goal_envs.__name__
EXAMPLES = Path(__file__).parents[2] / "examples"
GAMMA, N = 0.9, 3
PLACE, GOAL, CLOCK = range(3)  # the leaves


def walk(env="Walk", algo="dqn", kwargs=None, **settings):
    """Episodes outlast its segments, and their relabelled steps do not fit into one."""
    small = {"collector__envs": 2, "collector__segment_steps": 2, "algo__warmup_steps": 1000}
    target, settings = f"{ENVS}:{env}", {"algo__hindsight": True, **small, **settings}
    if ":" in algo:
        own = {"algo.gamma": GAMMA, "algo.n_steps": N, "algo.reward_scale": 1}
        return run_with_defaults(
            target, algo, own | {k.replace("__", "."): v for k, v in settings.items()}, **kwargs
        )
    return small_run(target, algo, kwargs, **settings)


def parts_of(segments):
    return [part for segment in segments if (part := under(HINDSIGHT, segment))]


def everything(run):
    replay = run.trainer.replay
    return replay.at(rows := step_rows(replay), np.ones(len(rows)))


def assert_right(run, segments, *, goal=2, ends=True, whole=True):
    """Works each step of the replay out again, from the actions that were really taken."""
    clock, place = steps_of(segments, f"obs.{CLOCK}"), steps_of(segments, f"obs.{PLACE}")[:, 0]
    choice, real = steps_of(segments, "choice"), steps_of(segments, "real")
    moves = real.round()[:, 0] if real.size else choice[:, 0].astype(int) - 1
    after = {(episode, t): x for (episode, t), x in zip(clock.tolist(), place + moves, strict=True)}
    sample, lengths = everything(run), Counter()
    for n, (episode, start) in enumerate(sample.obs[CLOCK].tolist()):
        own_goal, total, discount = sample.obs[GOAL][n, 0], 0.0, 1.0
        future = [after[episode, t] for t in range(int(start), LENGTH) if (episode, t) in after]
        assert own_goal == goal or own_goal in future
        move = sample.continuous[n].round() if real.size else sample.discrete[n] - 1
        assert sample.obs[PLACE][n] + move == future[0]
        most = N if sample.discount[n] == 0 else int(sample.next_obs[CLOCK][n, 1] - start)
        for k, x in enumerate(future[:most]):
            total += discount * ((x == own_goal) - cost_of(start + k) + CRASH * (x == WALL))
            discount *= 0 if x == WALL or (ends and x == own_goal) else GAMMA
        assert (sample.reward[n], sample.discount[n]) == pytest.approx((total, discount), abs=1e-5)
        if discount:
            following = [leaf[n, 0] for leaf in sample.next_obs]
            assert following == [future[most - 1], own_goal, episode]
            # A return is cut short only at the goal that it was given, or at the end of what has come.
            lengths[most == N or most == len(future) or future[most - 1] == own_goal] += 1
        if sample.mask is not None:
            assert sample.mask[n, 1] == (start % 2 == 0)
            assert not discount or sample.next_mask[n, 1] == ((start + most) % 2 == 0)
    assert lengths[True] > 20
    assert lengths[False] < N or not whole
    times = Counter(map(tuple, sample.obs[CLOCK].tolist()))
    assert max(times.values()) == Counter(times.values()).most_common(1)[0][0] == 5
    assert run.trainer.counts["remembered"] == len(clock)


@pytest.mark.parametrize(
    ("env", "algo", "kwargs"),
    slow_except(
        [
            ("Walk", "dqn", {}),
            ("Walk", "dqn", {"goal": 50}),  # which no episode reaches
            ("Walk", "rainbow", {"ends": False, "masked": True}),
            ("Announcing", "ddpg", {"box": True}),
            ("Announcing", "td3", {"goal": 50, "ends": False}),
            ("BatchOnly", "sac", {"box": True}),
            ("Foreseeing", "dqn", {}),
            ("Tensors", "dqn", {}),
            ("Walk", f"{EXAMPLES}/qr_dqn.py:QrDqn", {}),
            ("Walk", f"{EXAMPLES}/dpg.py:Dpg", {"box": True}),
            *(("vector", "dqn", {"mode": mode}) for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")),
        ],
        ("Walk", "dqn", {}),
        ("Walk", "rainbow", {"ends": False, "masked": True}),
        ("BatchOnly", "sac", {"box": True}),
    ),
)
def test_every_relabelled_return_is_the_plain_sum(env, algo, kwargs):
    run = walk(env, algo, kwargs)
    run.trainer.remember(segments := [run.collect() for _ in range(40)])
    assert max(len(part["valid"]) for part in parts_of(segments)) == run.record.schema.relabelled.max_steps
    assert_right(run, segments, goal=kwargs.get("goal", 2), ends=kwargs.get("ends", True))


@pytest.mark.slow
@pytest.mark.parametrize("lockstep", [False, True])
def test_copies_in_processes_relabel_too_and_a_lost_one_takes_only_its_episode(lockstep):
    more = {"staleness__lockstep": True, "collector__count": 1} if lockstep else {}
    run = walk(kwargs={"masked": True}, collector__vector="process", collector__envs=3, **more)
    segments = [run.collect() for _ in range(20)]
    if not lockstep:
        os.kill(run.envs()._copies[0].pid, signal.SIGKILL)
        while not run.envs().last_failure() or run.envs().failures(0):
            segments += [run.accept(message) for message in [run.message()] if message]
    segments += [run.collect() for _ in range(40)]
    run.close()
    run.trainer.remember(segments)
    assert_right(run, segments, whole=lockstep)


@pytest.mark.parametrize(
    ("env", "vector"),
    [("Walk", "python"), ("vector", "auto"), pytest.param("Walk", "process", marks=pytest.mark.slow)],
)
def test_copies_that_are_made_anew_for_other_arguments_go_on_relabelling(env, vector):
    run = walk(env, collector__vector=vector)
    segments = [run.collect() for _ in range(7)]
    run.envs().arguments.change({"fault": "none"})
    left = 40
    while left:  # a copy with a process of its own may be any number of segments late
        segments += [run.accept(message) for message in [run.message()] if message]
        left -= not run.envs().arguments.behind
    if vector == "process":
        run.close()
    run.trainer.remember(segments)
    assert_right(run, segments, whole=False)


def test_a_goal_is_uniform_over_the_future():
    rng, counts = np.random.default_rng(0), np.zeros((5, 5))
    for start, end in itertools.chain.from_iterable(future_spans(5, rng) for _ in range(4000)):
        counts[start:end, end - 1] += 1
    np.testing.assert_allclose(counts / 4000, np.triu(np.ones((5, 5))) / np.c_[5:0:-1], atol=0.03)


def test_ends_that_were_guessed_are_taken_back_once_any_episode_goes_on_at_its_goal():
    run = walk(kwargs={"goal": 50, "ends": False})
    run.trainer.remember(far := [run.collect() for _ in range(20)])
    assert_right(run, far, goal=50, ends=True)
    near = walk(kwargs={"goal": 0, "ends": False}, seed=1)
    proof = next(own for own in iter(near.collect, None) if own.get(f"{HINDSIGHT}goes_on"))
    guessed = everything(run)
    run.trainer.remember([proof])
    run.restart()
    known = everything(run)
    crashes = known.reward[: len(guessed.row)] < -1
    assert (guessed.discount[~crashes] == 0).any()
    assert (known.discount[: len(guessed.row)][~crashes] > 0).all()


def test_ends_follow_a_change_of_arguments_both_ways():
    run, seen = walk("Switching", kwargs={"ends": False}), []
    for ends in (False, True, False):
        run.envs().arguments.change({"ends": ends})
        run.trainer.remember([run.collect() for _ in range(60)])
        seen.append(run.trainer.replay.goes_on)
    assert seen == [True, False, True]


def late_ends(run, segments=80):
    """Returns the last relabelled rewards, and which of those steps end their episodes."""
    late = parts_of([run.collect() for _ in range(segments)])[-15:]
    guesses = not late[-1]["goes_on"][0]
    return steps_of(late, "reward"), (steps_of(late, "reached") & guesses) | steps_of(late, "terminated")


@pytest.mark.parametrize("tells", [True, False])
def test_a_reward_by_distance_ends_relabelled_episodes_as_near_as_real_successes_were(tells):
    run = walk("Near", kwargs={"goal": 3, "tells": tells})
    for radius in (1, 0, 1):  # as in a curriculum
        run.envs().arguments.change({"goal": 2 + radius, "radius": radius, "tells": tells})
        reward, ended = late_ends(run)
        assert {0, -1, -2} <= set(reward)
        np.testing.assert_array_equal(ended, reward >= -radius)


@pytest.mark.parametrize("tells", [True, False])
def test_a_reward_by_distance_ends_none_where_real_episodes_go_on_near_a_goal_that_they_never_match(tells):
    reward, ended = late_ends(walk("Near", kwargs={"goal": 1.5, "ends": False, "tells": tells}), 30)
    assert (0 in reward, ended.any()) == (True, False)


def test_a_reward_that_ignores_its_goal_relabels_nothing_though_no_probe_has_found_that(caplog):
    run = walk(kwargs={"fault": "own goal"}, collector__segment_steps=110)
    assert not parts_of([run.collect(), run.collect()])
    assert ["not self.goal" in line for line in caplog.messages] == [True]


def test_an_episode_counts_towards_recycling_once_its_relabelled_steps_are_sent():
    run, segments = walk(kwargs={"goal": 50}, collector__envs=1, collector__segment_steps=1), []
    while not run.sampler().episodes:
        segments.append(run.collect())
    ends = np.flatnonzero(steps_of(segments, "terminated") | steps_of(segments, "truncated"))
    assert len(steps_of(parts_of(segments), "reward")) == 4 * (ends[-1] + 1) > 6


@pytest.mark.parametrize("vector", ["python", pytest.param("process", marks=pytest.mark.slow)])
def test_after_a_controller_the_runs_own_steps_are_relabelled(vector):
    run = walk(start__demos=f"{ENVS}:onwards", start__demo_episodes=3, collector__vector=vector)
    first = run.sampler().usual
    run.trainer.imitate = lambda _: {}  # the clone is beside the point
    assert not parts_of(run.demonstrate())
    assert not first._stretches
    run.trainer.counts["remembered"][...] = 0
    run.trainer.remember(segments := [run.collect() for _ in range(60)])
    if vector == "process":
        run.close()
    assert_right(run, segments, whole=False)


def test_a_step_whose_info_rules_out_success_neither_ends_an_episode_nor_shows_that_they_go_on():
    run = walk("Gated")
    parts = parts_of([run.collect() for _ in range(40)])
    np.testing.assert_array_equal(steps_of(parts, "reached"), steps_of(parts, "reward") == 1)
    assert not parts[-1]["goes_on"]


def test_an_endless_episode_is_relabelled_in_stretches(monkeypatch):
    monkeypatch.setattr("mqrl.envs.relabelling.STRETCH_RANGE", (4, 4))
    run = walk(kwargs={"ends": False})
    assert parts_of([run.collect(), second := run.collect()]) == parts_of([second]) != []


@pytest.mark.parametrize(
    ("wrappers", "scale", "expected"),
    [
        ([f"{ENVS}:tenfold", "FlattenObservation"], 10, lambda x, g, c: [np.hstack([c, x, g])]),
        ([f"{ENVS}:relative"], 1, lambda x, g, c: [np.hstack([c, g - x])]),
        ([{"name": f"{ENVS}:DoublingOpenly", "kwargs": {"what": "reward"}}], 2, lambda *leaves: leaves),
        (
            [
                {"name": "TimeLimit", "kwargs": {"max_episode_steps": 99}},
                {"name": "TimeAwareObservation", "kwargs": {"flatten": False}},
            ],
            1,
            lambda x, g, c: [x, g, c, c[:, 1:]],
        ),
        (
            [{"name": "FrameStackObservation", "kwargs": {"stack_size": 2}}],
            1,
            lambda x, g, c: [None, np.stack([g, g], axis=1), None],
        ),
    ],
)
def test_under_wrappers_relabelled_steps_are_those_that_the_wrappers_would_give(wrappers, scale, expected):
    runs = walk(), walk(env__wrappers=wrappers)
    plain, wrapped = (parts_of([run.collect() for _ in range(15)]) for run in runs)
    np.testing.assert_allclose(steps_of(wrapped, "reward"), scale * steps_of(plain, "reward"), rtol=1e-5)
    np.testing.assert_array_equal(steps_of(wrapped, "reached"), steps_of(plain, "reached"))
    for n, leaf in enumerate(expected(*(steps_of(plain, f"obs.{n}") for n in range(3)))):
        if leaf is not None:
            np.testing.assert_array_equal(steps_of(wrapped, f"obs.{n}"), leaf)


def test_episodes_that_disagree_or_are_unfit_are_left_out_and_the_cause_is_named_once(caplog):
    run = walk(kwargs={"fault": "bonus"})
    segments = [run.collect() for _ in range(60)]
    ids, bonus = steps_of(segments, f"obs.{CLOCK}")[:, 0], steps_of(segments, "terminated")
    arrived = set(ids[bonus & (steps_of(segments, "reward") > -1)])
    assert len(arrived) > 1
    assert not arrived & set(steps_of(parts_of(segments), f"obs.{CLOCK}")[:, 0])
    assert ["where compute_reward gives" in line for line in caplog.messages] == [True]
    run = walk(kwargs={"fault": "glitch"})
    assert not any(HINDSIGHT.encode() in run.message() for _ in range(20))


def test_relabelled_steps_have_first_priorities_of_their_own_and_are_checked():
    run = walk("Announcing")
    segment = next(own for own in iter(run.collect, None) if parts_of([own]))
    (part,), actor, replay = parts_of([segment]), run.actor(), run.trainer.replay
    run.trainer.remember([segment])
    errors = first_priorities(part, run.config.algo, actor.units, actor.value)[:, 0]
    priorities = replay._tree.leaves[step_rows(replay)[-len(errors) :]]
    np.testing.assert_allclose(priorities, np.maximum(errors, 1e-3) ** 0.6, rtol=1e-4)
    schema, reward = run.record.schema, np.full_like(part["reward"], np.nan)
    with pytest.raises(Corrupt, match="among its relabelled steps, the field 'reward' has a NaN"):
        schema.check({**segment, f"{HINDSIGHT}reward": reward}, 4)
    with pytest.raises(Corrupt, match="unexpected"):
        walk(algo__hindsight=False).record.schema.check(segment, 4)


@pytest.mark.parametrize("algo", slow_except(["dqn", "sac"], "dqn"))
def test_a_restart_changes_nothing_and_only_real_steps_earn_updates(algo):
    settings = {"algo__warmup_steps": 8, "algo__replay_steps": 24, "algo__minibatch_size": 8}
    steady, restarted = (walk("Walk", algo, {"box": algo == "sac", "ends": False}, **settings) for _ in "ab")
    for n in range(16):
        steady.update(segment := steady.collect())
        restarted.update(segment)
        restarted.restart() if n % 5 == 4 else restarted.checkpoint()
    assert steady.trainer.replay.tail > 0
    assert_same_tensors(everything(steady).arrays(), everything(restarted).arrays())
    assert_same_tensors(saved := steady.trainer.save(), restarted.trainer.save())
    assert (steady.steps, saved["counts.gradient_steps"]) == (64, (64 - 8) * 2 // 8)


def test_another_number_of_ranks_keeps_the_relabelled_steps_and_what_is_known_of_ends():
    run = walk(kwargs={"ends": False}, algo__n_steps=1)
    two = Shards(run, 2)
    for _ in range(30):
        two.add(run.collect())
    three = Shards(run, 3, two.checkpoint())
    assert all(shard.goes_on for shard in three.all)
    assert sorted(three.steps()) == sorted(two.steps())


def test_scales_fit_both_the_relabelled_steps_and_the_real_ones():
    run = walk("Walk", "sac", {"goal": 50, "box": True}, algo__reward_scale=None)
    run.trainer.remember([run.collect() for _ in range(30)])
    inputs, _ = run.trainer.network.inputs(run.remembered().obs)
    assert len(inputs[:, GOAL].unique()) > 4
    assert inputs[:, GOAL].abs().max() < 3  # though the real goal never varies
    assert run.trainer.scale.span(None)[1] * run.trainer.scale.unit > 0.9  # and never pays
    flips = small_run(f"{EXAMPLES}/bit_flip.py:BitFlip", "dqn", algo__hindsight=True)
    flips.trainer.remember([flips.collect()])
    assert flips.trainer.scale.span(None)[0] == pytest.approx(-1 / (1 - GAMMA))
