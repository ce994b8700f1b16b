"""Arrays to the device, and weights back."""

import weakref

import numpy as np
import pytest
import torch

from mqrl.training.gpu.transfer import ALIGNMENT, BlockLayout, Download, LazyConcat, upload
from tests.support.small_runs import SEPARATE, assert_same_tensors, multiagent_run
from tests.training.gpu.runs import make_run

CPU = torch.device("cpu")


def test_a_block_holds_what_the_plain_path_gives():
    rng = np.random.default_rng(0)
    kinds = (bool, np.uint8, np.int16, np.uint16, np.uint64, np.float16, np.float32, np.float64)
    sources = [
        *(rng.integers(0, 200, (3, 5)).astype(kind) for kind in kinds),
        rng.random((2, 3, 4)).transpose(2, 0, 1),
        np.zeros((4, 0), np.float32),
        np.array(0.5, np.float32),
        LazyConcat(
            [np.ones((2, 3), np.uint16), np.zeros((0, 3), np.uint16), np.full((1, 3), 7, np.uint16)], 5
        ),
    ]
    layout = BlockLayout.of(sources)
    views = layout.views(layout.send(sources, CPU))
    for ours, theirs in zip(views, upload(sources, CPU), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert views[-1][:, 0].tolist() == [1, 1, 7, 0, 0]
    assert all(start % ALIGNMENT == 0 for start, *_ in layout.spans)


def test_a_download_keeps_dtypes_and_shapes_and_is_a_copy():
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "kernel": torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "none": torch.zeros(0),
        "column": torch.rand(1, 3)[:, 1],
        "count": torch.tensor(7),
    }
    expected, copy = {name: t.numpy().copy() for name, t in tensors.items()}, Download(tensors)
    tensors["kernel"].zero_()
    for name, array in copy.wait().items():
        np.testing.assert_array_equal(array, expected.pop(name), strict=True)
    assert not expected


@pytest.mark.parametrize("name", ["ppo with an lstm", "ppo", "dqn", "sac"])
def test_weights_that_are_collected_later_are_those_of_their_own_update(name):
    run = make_run(name)
    run.train(2)
    assert run.trainer.weights_later() is None
    run.trainer._weights.overlaps = True
    expected = {part: {n: a.copy() for n, a in own.items()} for part, own in run.trainer.weights().items()}
    later = run.trainer.weights_later()
    run.train(2)
    for part in ("acting", "rest"):
        assert_same_tensors(later()[part], expected[part])
    assert (run.trainer.weights()["acting"]["policy.bias"] != expected["acting"]["policy.bias"]).any()


@pytest.mark.parametrize("algo", ["ppo", "dqn", "maddpg"])
def test_the_weights_of_several_policies_are_collected_later_too(algo):
    run = multiagent_run("Cues", algo, {"count": 3}, policies=SEPARATE, policy_map={"capacity": 2})
    run.train(2)
    assert run.trainer.weights_later() is None
    inner = run.trainer.trainer
    for trainer in [inner] if algo == "maddpg" else inner.map.resident.values():
        trainer._weights.overlaps = True
    expected, later = run.version(), run.trainer.weights_later()
    run.train(2)
    assert_same_tensors(later()["acting"] | later()["rest"], expected)
    assert (run.version()["p0/policy.bias"] != expected["p0/policy.bias"]).any()


def test_a_trainer_that_is_let_go_frees_its_replay_at_once():
    run = make_run("sac")
    run.train(1)
    replay, run.learner = weakref.ref(run.trainer.replay), None
    assert replay() is None
