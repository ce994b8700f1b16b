import subprocess
import sys
from functools import partial

import pytest
import torch

from mqrl.training.gpu import device as tuning
from tests.support.small_runs import assert_same_tensors, small_run
from tests.training.gpu.runs import make_run, pixels


def trained_alike(name, atol):
    plain, compiled = make_run(name), make_run(name, learner__compile=True)
    for _ in range(3):
        segment = plain.collect()
        assert compiled.update(segment) == pytest.approx(plain.update(segment), rel=1e-3, abs=1e-4)
    assert_same_tensors(compiled.trainer.save(), plain.trainer.save(), atol=atol)


@pytest.mark.slow
def test_compiled_encoders_learn_what_plain_ones_do(caplog):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    trained_alike("ppo in one step", atol=1e-5)
    assert counters["stats"]["unique_graphs"] > before
    assert not [message for message in caplog.messages if "without torch.compile" in message]


@pytest.mark.slow
def test_a_cnn_in_bfloat16_compiles_as_one_graph(monkeypatch, caplog):
    """The back end that only traces spares a minute of generating code."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr(tuning, "has_bfloat16", lambda _: True)
    plain, compiled = pixels("auto"), pixels("auto", learner__compile=True)
    segment = plain.collect()
    assert compiled.update(segment) == pytest.approx(plain.update(segment), rel=1e-2, abs=1e-4)
    assert not [message for message in caplog.messages if "without torch.compile" in message]


def test_a_compiler_that_fails_costs_only_speed(monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("Failed to find C compiler.\nAnd a page more.")

    monkeypatch.setattr(torch, "compile", lambda forward: broken)
    monkeypatch.setattr(tuning, "use_numpy", lambda network: None)  # which rounds otherwise
    trained_alike("sac", atol=0)
    assert set(caplog.messages) == {
        "Training without torch.compile, as it failed: Failed to find C compiler."
    }


@pytest.mark.parametrize(
    ("device", "settings", "on"),
    [
        ("cpu", {}, False),
        ("cpu", {"learner__compile": True}, True),
        ("cuda", {}, True),
        ("cuda", {"learner__compile": False}, False),
        ("cuda", {"staleness__lockstep": True, "collector__count": 1}, False),
    ],
)
def test_auto_compiles_on_a_gpu_unless_the_run_must_repeat(device, settings, on):
    assert tuning._is_on(small_run("Counter", **settings).config, torch.device(device)) == on


def test_a_learner_on_a_cpu_never_imports_the_compiler():
    """That takes as long again as importing torch."""
    script = (
        "import sys, mqrl.learner.loop\n"
        "from tests.training.gpu.runs import make_run\n"
        "for name in ('ppo with an lstm', 'rainbow', 'sac'): make_run(name).train(2)\n"
        "print([name for name in ('torch._dynamo', 'torch._inductor', 'sympy') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
