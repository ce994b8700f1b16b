import pytest
import torch

from mqrl.training.gpu import device as tuning
from tests.training.gpu.runs import pixels


def first_convolution(run):
    """What it is given and what it makes, at each call."""
    calls = []
    run.trainer.network.encoder.cnns[0][0].register_forward_hook(lambda _, x, y: calls.append((x[0], y)))
    return calls


@pytest.mark.parametrize("observation", ["3x48x64", "48x64x3"])
def test_bfloat16_sees_the_same_images_and_finds_the_same_gradient_within_its_rounding(observation):
    runs = [pixels(precision, observation, algo__optimizer="sgd") for precision in ("float32", "bfloat16")]
    segment, start, calls = (
        runs[0].collect(),
        runs[0].trainer.save(),
        [first_convolution(run) for run in runs],
    )
    for run in runs:
        run.update(segment)
    (plain, _), (lowered, out) = (own[0] for own in calls)
    assert out.dtype == torch.bfloat16
    assert all(x.is_contiguous(memory_format=torch.channels_last) for x in (plain, lowered))
    torch.testing.assert_close(lowered.float(), plain, rtol=0.01, atol=0)
    names = [name for name in start if name.startswith("optimizer.first.encoder")]
    gradients = [torch.cat([torch.tensor(run.trainer.save()[n]).flatten() for n in names]) for run in runs]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.95
    assert {tensor.dtype for tensor in runs[1].trainer.network.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("hardware", "lockstep", "dtype"),
    [(True, False, torch.bfloat16), (False, False, torch.float32), (True, True, torch.float32)],
)
def test_auto_is_bfloat16_where_the_hardware_has_it_but_not_in_lockstep(
    monkeypatch, hardware, lockstep, dtype
):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda _: hardware)
    run = pixels("auto", staleness__lockstep=lockstep, collector__count=1)
    calls = first_convolution(run)
    run.train(1)
    assert calls[0][1].dtype == dtype
