"""The replay's sampling, returns and frames."""

import numpy as np
import pytest

from mqrl.training.replay.buffer import SumTree
from tests.support.parts import step_rows
from tests.support.small_runs import small_run, steps_of


def assert_frequencies(drawn, weights):
    """Chi-square, within four deviations of its mean."""
    counts, expected = np.bincount(drawn, minlength=len(weights)), len(drawn) * weights / weights.sum()
    assert not counts[weights == 0].any()
    used = weights > 0
    freedom = used.sum() - 1
    assert ((counts - expected)[used] ** 2 / expected[used]).sum() <= freedom + 4 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("size", [1, 16, 17, 300, 5000, 3_000_000])
def test_the_tree_samples_in_proportion_after_any_updates(size):
    rng, tree, weights = np.random.default_rng(size), SumTree(size), np.zeros(size)
    used = np.unique(np.append(rng.integers(size, size=2000), np.arange(min(size, 600))))
    for count in (len(used), 3, len(used) // 2):
        index = rng.permutation(used)[:count]
        weights[index] = rng.uniform(0.2, 5, len(index)) * ((rng.random(len(index)) < 0.7) | (index == 0))
        tree.set(index, weights[index])
    assert_frequencies(np.concatenate([tree.sample(500, rng) for _ in range(200)]), weights)


@pytest.mark.parametrize("size", [5000, 200_000])
@pytest.mark.parametrize("draw", [0.0, np.nextafter(1, 0)])
def test_rounding_never_lands_on_an_empty_leaf(draw, size):
    class Extreme:
        def random(self, count):
            return np.full(count, draw)

    tree, index = SumTree(size), np.array([17, 18, 300, 4000])
    tree.set(index, np.array([0.1, 1e6, 0.3, 1e-9]))
    assert set(tree.sample(7, Extreme())) <= set(index)


@pytest.mark.parametrize("prioritized", [True, False])
def test_frequencies_and_importance_weights_follow_first_and_updated_priorities(prioritized):
    run = small_run("uneven", "dqn", {"mode": "NEXT_STEP"}, collector__envs=3, algo__prioritized=prioritized)
    rng, segment, replay = np.random.default_rng(0), dict(run.collect()), run.trainer.replay
    segment["priority"] = rng.uniform(0.1, 9, segment["valid"].shape).astype(np.float32)
    replay.add(segment)
    rows, error = step_rows(replay), np.zeros(replay.rows)
    error[rows] = steps_of([segment], "priority") if prioritized else 1
    if prioritized:
        error[rows[:5]] = 30
        replay.reprioritize(rows[:5], error[rows[:5]])
    samples = [replay.sample(50, rng, 0.7) for _ in range(300)]
    assert_frequencies(np.concatenate([sample.row for sample in samples]), error**0.6)
    weight = (len(rows) * error[samples[0].row] ** 0.6 / (error**0.6).sum()) ** -0.7
    np.testing.assert_allclose(samples[0].weight, weight / weight.max(), rtol=1e-5)


@pytest.mark.parametrize("newest_of", [2, 3])
def test_the_newest_of_several_draws_favours_steps_by_their_age_after_the_ring_wraps(newest_of):
    run = small_run("Counter", "sac", {"action": "one float"}, collector__envs=1, algo__replay_steps=150)
    replay, rng = run.trainer.replay, np.random.default_rng(0)
    while replay.head < 1.5 * replay.rows:
        replay.add(run.collect())
    rows, weights = step_rows(replay), np.zeros(replay.rows)
    weights[rows] = np.diff(np.arange(len(rows) + 1) ** newest_of)
    drawn = np.concatenate([replay.sample(64, rng, 1.0, newest_of).row for _ in range(500)])
    assert_frequencies(drawn, weights)


def test_an_error_of_zero_or_nan_leaves_sampling_sound():
    run = small_run("Counter", "dqn", collector__envs=1, collector__segment_steps=3)
    replay = run.trainer.replay
    replay.add(run.collect())
    replay.reprioritize(step_rows(replay), np.array([0, np.nan, 0]))
    sample = replay.sample(3000, np.random.default_rng(0), 1.0)
    assert_frequencies(sample.row, np.ones(3))
    assert set(sample.weight) == {1}


@pytest.mark.parametrize("n", [1, 2, 5, 20])
def test_n_step_returns_are_the_plain_sums(n):
    run = small_run(
        "Strict", "dqn", {"length": 11}, collector__envs=2, collector__segment_steps=4, algo__n_steps=n
    )
    rng, segments = np.random.default_rng(n), [dict(run.collect(steps=1 + k % 4)) for k in range(12)]
    for segment in segments:
        segment["terminated"] = (rng.random(segment["valid"].shape) < 0.1) & ~segment["truncated"]
    run.trainer.remember(segments)
    reward, ended, cut = (
        np.concatenate([s[k] for s in segments]) for k in ("reward", "terminated", "truncated")
    )
    total, discount = np.zeros(reward.shape), np.ones(reward.shape)
    for t, b in np.ndindex(reward.shape):
        for k in range(t, min(t + n, len(reward))):
            total[t, b] += discount[t, b] * reward[k, b]
            discount[t, b] *= 0 if ended[k, b] else 0.9
            if ended[k, b] or cut[k, b]:
                break
    np.testing.assert_allclose(run.remembered().reward, total.ravel(), rtol=1e-5)
    np.testing.assert_allclose(run.remembered().discount, discount.ravel(), rtol=1e-5)


@pytest.mark.parametrize("observation", ["48x64x3", "3x48x64", "4x48x64x3"])
def test_images_come_back_exact_after_a_wrap_and_a_restart(observation):
    run = small_run(
        "Strict", "dqn", {"observation": observation}, collector__envs=2, collector__segment_steps=2,
        algo__replay_steps=16, algo__n_steps=1, algo__prioritized=False,
    )  # fmt: skip
    segments = [run.collect() for _ in range(5)]
    for segment in segments:
        run.trainer.remember([segment])
        run.checkpoint()
    run.restart()
    after = [s["obs.0"][1:].copy() for s in segments]
    for pictures, segment in zip(after, segments, strict=True):
        pictures[segment["truncated"]] = segment["final.0"]
    batch, held = run.remembered(), run.trainer.replay.steps
    assert 8 <= held < 20
    np.testing.assert_array_equal(batch.obs[0].numpy(), steps_of(segments, "obs.0")[-held:], strict=True)
    np.testing.assert_array_equal(batch.next_obs[0], np.concatenate(np.concatenate(after))[-held:])


@pytest.mark.parametrize("axis", [0, -1])
def test_a_frame_that_four_stacks_show_is_stored_once(axis):
    run = small_run("Film", "dqn", {"axis": axis}, collector__envs=2, algo__prioritized=False)
    run.trainer.remember([run.collect() for _ in range(3)])
    frames = 2 * (4 + 3 * 16)
    planes = run.trainer.replay._frames["obs.0"]._planes
    assert len({id(plane) for plane in planes.flat if plane}) == frames
    assert run.trainer.replay.take_increment()["obs.0.data"].nbytes < 1.02 * frames * 36 * 40
