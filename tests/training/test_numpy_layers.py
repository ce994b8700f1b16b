"""Dense layers in NumPy, against torch's own."""

import numpy as np
import pytest
import torch

from mqrl.training import numpy_layers
from mqrl.training.gpu import device as tuning
from tests.support.small_runs import assert_same_tensors, fitting_action, small_run

CASES = {
    "tanh": ("ppo", "unbounded", {}),
    "relu": ("impala", "unbounded", {"network__activation": "relu", "network__hidden": [16, 8]}),
    "no layer": ("ppo", "unbounded", {"network__hidden": []}),
    "norm": ("ppo", "unbounded", {"network__layer_norm": True}),
    "memory": ("ppo", "unbounded", {"network__memory": "gru"}),
    "image": ("ppo", "3x48x64", {}),
    "replay": ("dqn", "unbounded", {}),
    "critics": ("td3", "unbounded", {}),
}


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("algo", "observation", "settings"), CASES.values(), ids=CASES)
def test_updates_are_those_of_torchs_layers(monkeypatch, algo, observation, settings):
    monkeypatch.setattr(numpy_layers, "BLOCK_ROWS", 50)
    monkeypatch.setattr(numpy_layers, "LEAST_ROWS", 1)
    passes, blocks = [], numpy_layers._blocks
    monkeypatch.setattr(numpy_layers, "_blocks", lambda rows: passes.append(rows) or blocks(rows))

    def make():
        spaces = {"observation": observation, "action": fitting_action(algo)}
        return small_run("Strict", algo, spaces, algo__optimizer="sgd", **settings)

    ours = make()
    monkeypatch.setattr(tuning, "use_numpy", lambda network: None)
    theirs, before = make(), {name: array.copy() for name, array in ours.trainer.save().items()}
    for _ in range(2):
        segment = theirs.collect()
        theirs.update(segment)
        passes.clear()
        ours.update(segment)
    assert passes
    assert not np.array_equal(before["policy.weight"], ours.trainer.save()["policy.weight"])
    assert_same_tensors(ours.trainer.save(), theirs.trainer.save(), atol=2e-5)


def test_weights_that_changed_since_the_forward_pass_are_refused_as_torch_refuses_them():
    layer = torch.nn.Linear(3, 2)
    numpy_layers.use_numpy(layer)
    loss = layer(torch.ones(numpy_layers.LEAST_ROWS, 3)).sum()
    with torch.no_grad():
        layer.weight += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
