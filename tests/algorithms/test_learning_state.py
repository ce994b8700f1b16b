import numpy as np
import pytest
import torch

from mqrl.errors import BadInput
from tests.support.small_runs import assert_learner_agrees, assert_same_tensors, small_run

NETWORKS = {
    "mlp": {"observation": "nested"},
    "gru": {"observation": "unbounded", "network__memory": "gru"},
    "lstm on a board": {"observation": "5x5x12", "network__memory": "lstm"},
}


def scheduled(algo, network, **more):
    settings = dict(NETWORKS[network])
    return small_run(
        "Strict", algo, {"observation": settings.pop("observation"), "action": "nested"},
        collector__envs=4, collector__segment_steps=4, algo__minibatches=2, algo__epochs=2,
        algo__lr={"kind": "cosine", "start": 1e-3, "steps": 400},
        algo__entropy={"kind": "linear", "start": 0.1, "steps": 400},
        **settings, **more,
    )  # fmt: skip


def test_collectors_with_different_seeds_share_no_random_stream(algo):
    run = small_run("Features", algo)
    segments = [run.collect(slot) for slot in range(3)]
    for name in ("obs.0", "real"):
        streams = {segment[name][:, n].tobytes() for segment in segments for n in range(8)}
        assert len(streams) == 24


def test_the_normaliser_counts_each_sample_once_and_everyone_acts_alike(algo):
    run = small_run("Features", algo, collector__envs=10, collector__segment_steps=10)
    seen = []
    for _ in range(10):
        segments = [run.collect(slot) for slot in range(3)]
        seen += [segment["obs.0"][:-1].reshape(-1, 3).astype(np.float64) for segment in segments]
        run.update(*segments)
    seen, saved = np.concatenate(seen), run.trainer.save()
    assert saved["normalizer.count"] == len(seen) == 3000
    np.testing.assert_allclose(saved["normalizer.mean"], seen.mean(axis=0), rtol=1e-9)
    np.testing.assert_allclose(saved["normalizer.variance"], seen.var(axis=0), rtol=1e-6, atol=1e-20)

    obs = seen.astype(np.float32)
    with torch.no_grad():
        inputs = run.trainer.network.inputs([torch.from_numpy(obs)])[0]
        learner = run.trainer.network([torch.from_numpy(obs)], torch.zeros(3000, 0))[0].numpy()
    assert inputs.std(0).tolist() == pytest.approx([1, 1, 0], abs=1e-3)
    assert inputs.mean(0).tolist() == pytest.approx([0, 0, 0], abs=1e-3)
    late_collector = run.actor()
    run.restart()
    for actor in (late_collector, run.actor()):
        decision = actor.act([obs], None, actor.blank_state(3000), deterministic=True)
        np.testing.assert_allclose(decision.continuous, learner, atol=1e-5)


def recall(algo, memory):
    """Segments of 12 steps cut through episodes of 9, and one in seven is dropped."""
    run = small_run(
        "Recall", algo, network__memory=memory, collector__envs=16, collector__segment_steps=12,
        algo__gamma=0.99, algo__entropy=0.02, algo__minibatches=2,
    )  # fmt: skip
    for n in range(200 if memory != "none" else 30):
        segment = run.collect()
        if n % 7 != 3:
            run.update(segment)
        if n % 10 == 9 and run.score(64) == 1:
            break
    return run


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_memory_recalls_a_cue_across_segments(algo, memory):
    run = recall(algo, memory)
    assert run.score(128) == 1
    assert_learner_agrees(run, run.collect(), run.collect(steps=5), run.collect())


def test_without_memory_recall_stays_at_chance(algo):
    assert recall(algo, "none").score(256) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_restart_halfway_through_twenty_batches_changes_nothing(algo, network):
    steady, restarted = scheduled(algo, network), scheduled(algo, network)
    for n in range(20):
        segment = steady.collect()
        if n == 10:
            restarted.restart()
        assert steady.update(segment) == restarted.update(segment)
    assert_same_tensors(steady.trainer.save(), restarted.trainer.save())


def test_a_checkpoint_is_not_changed_by_later_updates(algo):
    run = scheduled(algo, "gru")
    saved = run.trainer.save()
    copies = {name: array.copy() for name, array in saved.items()}
    run.train(1)
    assert_same_tensors(saved, copies)


def test_the_learning_rate_follows_the_steps_consumed(algo):
    run = small_run("Counter", algo, algo__lr={"kind": "linear", "start": 0.04, "steps": 256})
    assert [run.train(1)["lr"] for _ in range(4)] == pytest.approx([0.04, 0.02, 0, 0])


def test_weights_of_another_shape_are_refused_by_name(algo):
    other = small_run("Counter", algo, network__hidden=[8]).checkpoint()
    with pytest.raises(BadInput, match=r"weight is \[8, 1\], not \[16, 1\]"):
        small_run("Counter", algo).restart(other)
