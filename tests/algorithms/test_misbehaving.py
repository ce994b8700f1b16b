import numpy as np
import pytest

from mqrl.errors import Corrupt
from tests.support.small_runs import assert_learner_agrees, assert_same_tensors, small_run


def test_observations_and_actions_survive_an_environment_that_overwrites_them(algo):
    run = small_run("Vandal", algo, collector__envs=2, collector__segment_steps=7)
    segment = run.collect()
    assert segment["obs.0"][:, 1, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2]
    assert segment["final.0"].tolist() == [[5], [5]]
    assert segment["real"].all()
    np.testing.assert_allclose(segment["real"].sum(-1), segment["reward"], atol=1e-6)
    assert_learner_agrees(run, segment)


@pytest.mark.parametrize("memory", ["none", "lstm"])
@pytest.mark.parametrize(("fault", "field"), [("obs", "observation 'speed'"), ("reward", "field 'reward'")])
def test_a_value_that_is_not_finite_costs_its_own_segment_and_no_other(algo, memory, fault, field):
    run = small_run("Poisoned", algo, {"fault": fault}, collector__segment_steps=4, network__memory=memory)
    with pytest.raises(Corrupt, match=f"the {field} has a NaN or infinite value"):
        run.collect()
    assert run.train(2)["skipped"] == 0
    assert all(np.isfinite(array).all() for array in run.trainer.save().values())


def test_the_steps_before_an_exception_are_kept_and_are_not_terminal(algo):
    run = small_run("Poisoned", algo, {"fault": "raise"})
    segment = run.accept(run.message())
    with pytest.raises(RuntimeError, match="the simulator broke"):
        raise run.sampler().failure
    assert segment["obs.0"][:, 0, 0].tolist() == [0, 1, 2]
    assert not (segment["terminated"] | segment["truncated"]).any()
    assert run.update(segment)["skipped"] == 0


def test_a_nan_gradient_skips_the_update_and_the_next_one_works(algo):
    run = small_run(
        "Strict", algo, {"action": "nested"}, algo__scale_rewards=False, network__normalize_obs=False
    )
    run.train(1)
    before, descend = run.trainer.save(), run.trainer.descend
    run.trainer.descend = lambda loss: descend(loss * np.nan)
    assert run.train(1)["skipped"] == 1
    counted = {name: array for name, array in run.trainer.save().items() if name.startswith("returns.")}
    assert_same_tensors(run.trainer.save(), {**before, **counted, "optimizer.skipped": np.float32(1)})
    del run.trainer.descend
    assert run.train(1)["skipped"] == 1
    assert (run.trainer.save()["policy.weight"] != before["policy.weight"]).any()


@pytest.mark.parametrize("field", ["reward", "obs.0", "real", "logp", "state"])
@pytest.mark.parametrize("value", [3e38, -3e38])
def test_a_huge_finite_value_never_makes_the_weights_infinite(algo, field, value):
    run = small_run("Strict", algo, {"action": "nested"}, network__memory="gru", collector__envs=2)
    run.train(1)
    segment = run.collect()
    run.update({**segment, field: np.full_like(segment[field], value)})
    skipped = float(run.trainer.save()["optimizer.skipped"])
    assert run.train(1)["skipped"] == skipped
    assert all(np.isfinite(array).all() for array in run.trainer.save().values())


def test_each_copy_gets_an_index_of_its_own(algo):
    run = small_run("Numbered", algo, collector__envs=3)
    indexes = [run.collect(slot)["obs.0"][0, :, 0].tolist() for slot in (0, 1, 4)]
    assert indexes == [[0, 1, 2], [3, 4, 5], [12, 13, 14]]


def test_any_object_in_info_is_ignored_and_named_numbers_are_summed(algo):
    fields = ["t", "arm.load", "lock", "gap", "absent"]
    run = small_run("Chatty", algo, env__info=fields, collector__envs=2, collector__segment_steps=5)
    for _ in range(2):
        segment = run.collect()
        assert segment["info"].tolist() == [[30, 10], [5, 10], [0, 0], [0, 0], [0, 0]]
    assert run.update(segment)["skipped"] == 0
