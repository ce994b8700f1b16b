import numpy as np
import pytest
import torch

from mqrl.envs.batch import Misbehaved
from tests.support.known_answers import SPACES
from tests.support.small_runs import assert_learner_agrees, small_run

SMALL = list(SPACES)[: list(SPACES).index("text")]
FEW = {"collector__envs": 2, "collector__segment_steps": 4}


def assert_it_trains_and_plays(run):
    before = run.trainer.save()
    for _ in range(2):
        segment = run.collect()
        assert_learner_agrees(run, segment)
        charts = run.update(segment)
    assert charts["skipped"] == 0
    assert np.isfinite(list(charts.values())).all(), charts
    assert (run.trainer.save()["value.weight"] != before["value.weight"]).any()
    assert run.score(2) > 0
    return segment


@pytest.mark.parametrize("space", SMALL)
def test_a_space_works_for_observations_and_actions_in_its_declared_form(algo, space):
    run = small_run("Strict", algo, {"observation": space, "action": space}, algo__minibatches=2, **FEW)
    assert_it_trains_and_plays(run)


@pytest.mark.parametrize(
    ("space", "encoder", "printed"),
    [
        ("48x64x3", "auto", "nature CNN on the image (3x48x64, from channels last)"),
        ("3x48x64", "auto", "nature CNN on the image (3x48x64, from channels first)"),
        ("4x48x64x3", "auto", "nature CNN on the image (12x48x64, from channels last)"),
        ("5x5x12", "auto", "board CNN on the image (12x5x5, from channels last)"),
        ("10x10x4", "auto", "board CNN on the image (4x10x10, from channels last)"),
        ("48x64x3", "small", "small CNN on the image (3x48x64, from channels last)"),
        ("48x64x3", "resnet", "resnet CNN on the image (3x48x64, from channels last)"),
        ("10x10x4", "mlp", "MLP 16 tanh"),
        ("camera and joints", "auto", "nature CNN on camera (1x40x40, from channels last) + MLP 16 tanh"),
    ],
)
def test_an_image_gets_a_fitting_encoder_and_keeps_its_dtype(algo, space, encoder, printed):
    run = small_run("Strict", algo, {"observation": space}, network__encoder=encoder, algo__lr=1e-4, **FEW)
    assert str(run.record.net_spec) == printed
    segment = assert_it_trains_and_plays(run)
    dtype = SPACES[space].dtype or np.uint8
    assert segment["obs.0"].dtype == run.evaluate(segment)[0].obs[0].numpy().dtype == dtype


@pytest.mark.parametrize("space", ["48x64x3", "4x48x64x3"])
def test_collectors_and_a_restarted_learner_take_off_the_same_background(algo, space):
    run = small_run("Strict", algo, {"observation": space}, network__image_scale="centered", **FEW)
    assert_it_trains_and_plays(run)
    offsets = run.trainer.weights()["acting"]["inputs.range_0"][0].copy()
    assert offsets.mean() == pytest.approx(127.5, abs=2)  # the pixels are random
    run.restart(run.checkpoint())
    np.testing.assert_allclose(run.trainer.save()["normalizer.image.0.background"], offsets, rtol=1e-6)


def lamp(algo, encoder, lr):
    return small_run(
        "Lamp", algo, network__encoder=encoder, collector__segment_steps=6,
        algo__lr=lr, algo__entropy=0.05, network__hidden=[64], network__activation="relu",
    )  # fmt: skip


def test_a_picture_and_a_symbol_are_learned_together(algo):
    run = lamp(algo, "auto", 0.002)
    assert any(run.train(20) and run.score(32) == 2 for _ in range(25))


@pytest.mark.slow
def test_the_resnet_learns_to_see(algo):
    run = lamp(algo, "resnet", 0.001)
    run.train(30)
    segment = run.collect()
    right_half_is_lit = segment["obs.0"][:-1, :, 0, -1, 0] > 0
    assert (segment["choice"][..., 0] == right_half_is_lit).mean() > 0.85


def test_keys_are_matched_by_name_and_a_choice_with_two_floats_is_learned(algo):
    run = small_run("Shuffled", algo, algo__lr={"kind": "linear", "start": 0.02, "steps": 128 * 60})
    run.train(60)
    for cue, decoy in np.ndindex(2, 2):
        choice, push = run.best_action(cue, decoy)
        assert choice == cue + 1
        assert push == pytest.approx([0.5, -0.5], abs=0.15)


def test_noise_is_scaled_to_each_dimension_and_the_optimum_is_found(algo):
    run = small_run("Target", algo, network__log_std=-1.5, algo__lr=0.02)
    actor = run.actor()
    (actions,) = actor.act([np.ones((4000, 1), np.float32)], None, actor.blank_state(4000)).action
    assert actions.std(axis=0) == pytest.approx(np.exp(-1.5) * np.array([1, 0.02, 0]), rel=0.05)
    run.train(50)
    (best,) = run.best_action([1.0])
    assert (np.abs(best - [11.5, 0, 7]) <= [0.1, 0.002, 0]).all(), best


def test_an_optimum_outside_the_unit_range_is_found_without_bounds(algo):
    run = small_run("UnboundedTarget", algo, algo__lr={"kind": "linear", "start": 0.03, "steps": 128 * 50})
    run.train(50)
    assert run.best_action([1.0])[0] == pytest.approx([2], abs=0.15)


@pytest.mark.parametrize("form", ["int", "float", "scalar", "array", "mixed"])
def test_rewards_come_in_any_form(algo, form):
    run = small_run("Paying", algo, {"form": form})
    segment = run.collect()
    assert (segment["reward"] == 2).all()
    assert (segment["episodes"] == [10, 5]).all()
    assert run.update(segment)["skipped"] == 0


def test_a_reward_of_two_numbers_is_refused():
    with pytest.raises(Misbehaved, match="Each reward must be one number"):
        small_run("Paying", kwargs={"form": "pair"}).collect()


def test_one_legal_action_of_500_is_always_taken_and_gradients_stay_finite(algo):
    run = small_run("OneLegal", algo, algo__entropy=0.1, algo__minibatches=2)
    for _ in range(3):
        # The short segment's padding has masks in which nothing is legal.
        segments = run.collect(0), run.collect(1, steps=3)
        charts = run.update(*segments)
        assert (charts["skipped"], charts["entropy"], charts["kl"]) == (0, 0, 0)
    assert (segments[0]["logp"] == 0).all()
    with torch.no_grad():
        run.trainer.network.policy.bias[7] = 1000
    assert_learner_agrees(run, run.collect())
    assert run.score(8) > 0


def test_an_empty_mask_before_the_end_is_a_named_error(algo):
    with pytest.raises(Misbehaved, match="action_mask is empty, but the episode has not ended"):
        small_run("OneLegal", algo, {"empty_at": 3}).collect()
