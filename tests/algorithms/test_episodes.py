import gc
import inspect
import sys

import numpy as np
import pytest

from tests.support.small_runs import assert_learner_agrees, assert_same_tensors, small_run

MODES = ["NEXT_STEP", "SAME_STEP", "DISABLED"]


def size_of(root):
    """The bytes of all the data that an object keeps alive."""
    found, todo = {}, [root]
    while todo:
        thing = todo.pop()
        if id(thing) not in found and not callable(thing) and not inspect.ismodule(thing):
            found[id(thing)] = thing
            todo += [thing.base] if isinstance(thing, np.ndarray) else gc.get_referents(thing)
    return sum(map(sys.getsizeof, found.values()))


def decay(start, steps):
    return {"kind": "linear", "start": start, "steps": steps}


# Without a bootstrap, the one value is the mean over an episode of the returns 1, 1.9, 2.71, 3.44 and 4.1.
@pytest.mark.parametrize(("end", "value"), [("truncated", 10), ("terminated", 2.63), ("both", 2.63)])
def test_only_a_truncated_episode_bootstraps(algo, end, value):
    run = small_run(
        "Constant", algo, {"end": end},
        collector__envs=2, collector__segment_steps=10, algo__gae_lambda=1, algo__lr=decay(0.05, 2000),
    )  # fmt: skip
    run.train(100)
    assert run.evaluate(run.collect())[1].value.mean() == pytest.approx(value, rel=0.03)


def test_the_bootstrap_uses_the_last_observation_and_the_next_action_the_first(algo):
    run = small_run("Counter", algo, collector__envs=1, collector__segment_steps=10)
    run.train(3)
    segment = run.collect()
    batch, seen = run.evaluate(segment)
    assert batch.obs[0][batch.row].flatten().tolist() == [0, 1, 2, 3, 4] * 2
    assert batch.obs[0][batch.next_row].flatten().tolist() == [1, 2, 3, 4, 5] * 2
    assert seen.next_value[3] == seen.value[4]
    assert seen.next_value[4] not in seen.value
    assert_learner_agrees(run, segment)


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_with_memory_a_truncation_bootstraps_as_if_the_episode_went_on(algo, memory):
    values = []
    for length in (5, 100):
        run = small_run("Counter", algo, {"length": length}, network__memory=memory)
        values.append(run.evaluate(run.collect())[1])
    np.testing.assert_allclose(values[0].next_value[:5], values[1].value[1:6], atol=1e-6)
    np.testing.assert_allclose(values[0].value[5:10], values[0].value[:5], atol=1e-6)


@pytest.mark.parametrize("end", ["truncated", "terminated"])
@pytest.mark.parametrize("masks", [None, "info", "observation"])
@pytest.mark.parametrize("mode", [*MODES, "python"])
def test_every_autoreset_mode_gives_the_same_transitions_and_returns(algo, mode, masks, end):
    kwargs = {"end": end} | ({"masks": masks} if masks else {})
    env, kwargs = ("uneven_copy", kwargs) if mode == "python" else ("uneven", {"mode": mode, **kwargs})
    run = small_run(env, algo, kwargs, collector__envs=3, collector__segment_steps=11, network__memory="gru")
    seen, episodes = [[], [], []], []
    for _ in range(2):
        segment = run.collect()
        assert_learner_agrees(run, segment)
        batch, _ = run.evaluate(segment)
        t, t_next = (batch.obs[-1][rows][..., 0] for rows in (batch.row, batch.next_row))
        columns = np.stack([t, t_next * ~batch.terminated, batch.reward, getattr(batch, end)], axis=-1)
        for n in range(3):
            seen[n] += columns[:, n][segment["valid"][:, n]].tolist()
        episodes += segment["episodes"].tolist()
        assert run.update(segment)["skipped"] == 0

    for length, transitions in zip((3, 5, 7), seen, strict=True):
        episode = [[t, t + 1, 1, 0] for t in range(length - 1)]
        episode.append([length - 1, length if end == "truncated" else 0, 1, 1])
        count = 22 - (22 // (length + 1) if mode == "NEXT_STEP" else 0)
        assert transitions == (episode * 8)[:count]
    assert {tuple(episode) for episode in episodes} == {(3, 3), (5, 5), (7, 7)}
    counted = [transition[0] for transitions in seen for transition in transitions]
    saved = run.trainer.save()
    assert saved["normalizer.count"] == run.steps == len(counted)
    assert saved["normalizer.mean"] == pytest.approx([np.mean(counted)])


@pytest.mark.parametrize("minibatches", [1, 3])
@pytest.mark.parametrize("memory", ["none", "gru"])
def test_the_reset_step_reaches_no_loss(algo, memory, minibatches):
    saved = []
    for junk in (False, True):
        run = small_run(
            "uneven", algo, {"mode": "NEXT_STEP"},
            collector__envs=3, network__memory=memory, algo__minibatches=minibatches, algo__epochs=2,
        )  # fmt: skip
        segment = {name: array.copy() for name, array in run.collect().items()}
        resets = ~segment["valid"]
        assert resets.any()
        if junk:
            segment["reward"][resets], segment["logp"][resets] = 1000, -7
            segment["choice"][resets] ^= 1
            segment["obs.0"][:-1][resets] = -40
        run.update(segment)
        saved.append(run.trainer.save())
    assert_same_tensors(*saved, atol=1e-6)


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
def test_segments_of_unequal_length_mean_in_a_batch_what_they_mean_alone(algo, memory):
    run = small_run("Strict", algo, {"action": "nested"}, network__memory=memory, collector__envs=2)
    run.train(2)
    segments = [run.collect(slot, steps) for slot, steps in enumerate([4, 16, 1])]
    batch, together = run.evaluate(*segments)
    assert batch.valid.sum(0).tolist() == [4, 4, 16, 16, 1, 1]
    for n, segment in enumerate(segments):
        place = np.s_[: len(segment["valid"]), 2 * n : 2 * n + 2]
        own_batch, alone = run.evaluate(segment)
        assert batch.continues[place].equal(own_batch.continues)
        for ours, theirs in zip(together, alone, strict=True):
            np.testing.assert_allclose(ours[place], theirs, atol=1e-5)


def test_short_segments_teach_the_same_value(algo):
    run = small_run("Constant", algo, collector__envs=1, algo__lr=decay(0.05, 2000), algo__minibatches=2)
    for _ in range(90):
        run.update(run.collect(0, 3), run.collect(1), run.collect(2, 1))
    assert run.evaluate(run.collect())[1].value.mean() == pytest.approx(10, rel=0.03)


def test_an_episode_that_never_ends_reports_no_return_and_keeps_memory_flat(algo):
    run = small_run("Counter", algo, {"length": -1}, collector__envs=2, network__memory="gru")
    assert all(np.isfinite(list(run.train(1).values())))
    assert run.collect()["episodes"].shape == (0, 2)
    sizes = []
    for _ in range(2):
        run.train(20)
        sizes.append(size_of([run.sampler(), run.trainer]))
    assert sizes[1] - sizes[0] < 20 * 16  # a byte a step
