"""What only a GPU can show."""

import numpy as np
import pytest
import torch

from mqrl.errors import BadInput
from mqrl.training import off_policy
from mqrl.training.gpu.device import explaining_memory
from mqrl.training.gpu.transfer import Download, upload
from tests.support.small_runs import assert_learner_agrees, assert_same_tensors, small_run
from tests.training.gpu.runs import NAMES, make_run, pixels, trainer_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU here")


@pytest.mark.parametrize("graphs", [None, False], ids=["graphs", "plain"])
@pytest.mark.parametrize("name", NAMES)
def test_updates_on_a_gpu_are_the_cpus_within_rounding(name, graphs, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(off_policy, "PRIORITY_DELAY", 0)
    # SGD, as Adam's first step is the gradient's sign, which rounding can flip.
    cpu, gpu = (
        make_run(name, algo__optimizer="sgd", **more)
        for more in ({}, {"learner__device": "cuda", "learner__compile": "auto" if graphs is None else False})
    )
    for _ in range(10):
        segment = cpu.collect()
        cpu.update(segment)
        gpu.update(segment)
    assert_same_tensors(trainer_of(gpu).save(), trainer_of(cpu).save(), atol=1e-3)
    assert bool(trainer_of(gpu)._runner.replays) == (graphs is None)


@pytest.mark.parametrize("name", ["ppo", "ppo with an lstm"])
def test_a_checkpoint_from_a_gpu_loads_on_a_cpu(name):
    cpu, gpu = make_run(name), make_run(name, learner__device="cuda")
    gpu.train(5)
    cpu.restart(gpu.checkpoint())
    assert_same_tensors(cpu.trainer.save(), gpu.trainer.save())
    assert_learner_agrees(cpu, gpu.collect())
    assert cpu.train(1)["skipped"] == 0


def test_a_large_cnn_is_compiled_and_captured_in_bfloat16_and_never_synchronises(caplog):
    run = pixels("auto", learner__device="cuda")
    segment = run.collect()
    for _ in range(5):
        run.update(segment)
    torch.cuda.set_sync_debug_mode("error")
    try:
        charts = run.trainer.update([segment], run.updates, run.steps)
        later = run.trainer.weights_later()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (float(charts["skipped"]), run.trainer._runner.replays) == (0, 3)
    assert_same_tensors(later()["acting"], run.trainer.weights()["acting"])
    assert not [message for message in caplog.messages if "Training without" in message]


def test_copies_in_flight_do_not_overwrite_one_another():
    device, copies = torch.device("cuda"), []
    busy = torch.rand(4096, 4096, device=device)
    for n in range(20):
        (tensor,) = upload([np.full(1 << 20, n, np.float32)], device)
        torch.mm(busy, busy)  # so that the host runs ahead
        copies.append(Download({"sum": tensor + 1}))
    assert [np.unique(copy.wait()["sum"]).tolist() for copy in copies] == [[n + 1] for n in range(20)]


def test_running_out_of_memory_is_explained():
    with (
        pytest.raises(BadInput, match="GPU ran out of memory"),
        explaining_memory(small_run("Counter").config),
    ):
        torch.empty(1 << 44, dtype=torch.uint8, device="cuda")
