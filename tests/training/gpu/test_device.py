import logging

import pytest
import torch

from mqrl.errors import BadInput
from mqrl.training.gpu.device import announce_device, choose_device, explaining_memory
from tests.support.small_runs import small_run

# In torch's words.
FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")


@pytest.mark.parametrize(("build", "fix"), [(None, "Install a CUDA build"), ("13.0", "Check nvidia-smi")])
def test_cuda_without_a_gpu_is_refused_and_auto_takes_the_cpu(monkeypatch, build, fix):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(BadInput, match=f"{fix}.*, or set learner.device=auto"):
        choose_device("cuda")


@pytest.fixture
def gpu(monkeypatch):
    """Puts a GPU of some capability before the CUDA 13 build of torch, which has these kernels."""

    def install(name, capability):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_120", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)

    return install


def test_the_gpu_is_logged_by_name(gpu, caplog):
    gpu("Tesla T4", (7, 5))
    with caplog.at_level(logging.INFO, "mqrl"):
        assert [announce_device(setting) for setting in ("auto", "cpu")] == ["cuda", "cpu"]
    assert caplog.messages == ["Training on the GPU: Tesla T4.", "Training on the CPU."]


def test_a_gpu_too_old_for_the_build_is_not_tried(gpu):
    gpu("Tesla V100", (7, 0))
    assert choose_device("auto").type == "cpu"
    with pytest.raises(BadInput, match="as old as the Tesla V100. Install a build for CUDA 12"):
        choose_device("cuda")


@pytest.mark.parametrize(("visible", "warned"), [("0", True), ("", False)])
def test_a_gpu_whose_driver_is_out_of_reach_is_not_left_idle_in_silence(
    monkeypatch, tmp_path, caplog, visible, warned
):
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr("mqrl.training.host._DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert announce_device("auto") == "cpu"
    assert ("driver 580 or later" in caplog.text, "LD_LIBRARY_PATH" in caplog.text) == (warned, warned)


@pytest.mark.slow
def test_the_device_is_in_the_log_and_in_status_also_after_the_run(shell):
    shell.run("init", "CartPole-v1", "--set", "learner.device=cpu", "--set", "eval.enabled=false")
    assert shell.status()["device"] is None
    assert "Training on the CPU." in shell.run("train", "CartPole-v1", "--run", "cartpole", "--steps", 1).err
    assert shell.run("status", "--json").json["device"] == "cpu"


@pytest.mark.parametrize(
    ("algo", "error", "message"),
    [
        ("ppo", FULL, r"asked for 2.00 GiB more. Lower algo.batch_steps from [\d,]+ raise algo.minibatches,"),
        ("sac", RuntimeError("CUDA error: out of memory"), r"memory\. Lower algo.minibatch_size from 32,"),
        ("sac", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "nvidia-smi"),
    ],
)
def test_a_full_gpu_names_the_setting_to_lower(algo, error, message):
    with pytest.raises(BadInput, match=message), explaining_memory(small_run("Features", algo).config):
        raise error


def test_other_faults_stay_what_they_are():
    with pytest.raises(RuntimeError, match="illegal"), explaining_memory(small_run("Features").config):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
