import pytest
import torch

from mqrl.algos.gpu.device import choose_device, explaining_memory
from mqrl.errors import BadInput
from tests.algos.pipeline import Pipeline

# In torch's words.
FULL = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of")


@pytest.mark.parametrize(("build", "fix"), [(None, "Install a CUDA build"), ("13.0", "Check nvidia-smi")])
def test_cuda_without_a_gpu_is_refused_and_auto_takes_the_cpu(monkeypatch, build, fix):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(BadInput, match=f"{fix}.*, or set learner.device=auto"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("algo", "error", "message"),
    [
        ("ppo", FULL, r"asked for 2.00 GiB more. Lower algo.batch_steps from [\d,]+ raise algo.minibatches,"),
        ("sac", RuntimeError("CUDA error: out of memory"), r"memory\. Lower algo.minibatch_size from 32,"),
        ("sac", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"), "nvidia-smi"),
    ],
)
def test_a_full_gpu_names_the_setting_to_lower(algo, error, message):
    with pytest.raises(BadInput, match=message), explaining_memory(Pipeline("Features", algo).config):
        raise error


def test_other_faults_stay_what_they_are():
    with pytest.raises(RuntimeError, match="illegal"), explaining_memory(Pipeline("Features").config):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
