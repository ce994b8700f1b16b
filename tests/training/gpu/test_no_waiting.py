"""Updates on torch's meta device, whose tensors have no values: asking for one is an error."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mqrl.run.actors import make_trainer
from mqrl.run.retry import Retrier
from tests.support.small_runs import small_run
from tests.training.gpu.runs import NAMES, make_run

META = torch.device("meta")


class Crossings(TorchDispatchMode):
    """Notes what goes to the device, and refuses any of it that the host would have to wait for."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if "_fused_" in str(operator):  # not all have a meta kernel
            return None
        out = operator(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, out)) if isinstance(leaf, torch.Tensor)]
        on_host = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim]
        if on_host and any(tensor.is_meta for tensor in tensors):
            assert kwargs.get("non_blocking"), f"{operator} waits for the device"
            self.sent += on_host
        return out


@pytest.fixture
def on_meta(monkeypatch):
    def switch():
        monkeypatch.setattr("mqrl.training.gpu.device.choose_device", lambda _: META)

    return switch


@pytest.mark.parametrize("name", NAMES)
def test_an_update_never_waits_for_the_device(name, on_meta):
    uniform = {"algo__prioritized": False} if name in ("dqn", "rainbow", "ddpg") else {}
    run = make_run(name, **uniform)
    segments = [run.collect() for _ in range(4)]
    on_meta()
    trainer = make_trainer(run.record, run.objects, Retrier())
    with Crossings():
        charts = [trainer.update([segment], n, 16 * n) for n, segment in enumerate(segments)]
    assert any(isinstance(value, torch.Tensor) and value.is_meta for value in charts[-1].values())


@pytest.mark.parametrize("algo", ["a3c", "ars"])
def test_applying_what_collectors_worked_out_never_waits_either(algo, on_meta):
    run = small_run("Features", algo)
    segments = run.batch()
    on_meta()
    trainer = make_trainer(run.record)
    with Crossings():
        assert trainer.update(segments, 0, 0)["grad_norm"].is_meta


def test_a_batch_crosses_as_one_block_with_its_images_as_bytes(on_meta):
    run = small_run("Strict", "ppo", {"observation": "3x48x64", "action": "two"}, collector__envs=2)
    segment = run.collect()
    on_meta()
    trainer = make_trainer(run.record)
    with Crossings() as crossings:
        trainer.update([segment], 0, 0)
    pixels = segment["obs.0"].size + segment["final.0"].size
    ranges, block = crossings.sent
    assert ranges.nbytes < 1000
    assert pixels < block.nbytes < 1.05 * pixels


@pytest.mark.parametrize(
    "wait", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.cpu(), lambda x: x[torch.arange(2)]]
)
def test_this_check_notices_a_wait(wait):
    with pytest.raises((RuntimeError, AssertionError)), Crossings():
        wait(torch.zeros(3, device=META))
