"""`python -m benchmarks.learner` compares like with like. How fast either side is, is no test's business."""

import pytest
import torch

from benchmarks import learner, learner_segments
from mqrl.run.record import Record
from tests.support.parts import trainer_for

CPU = torch.device("cpu")


@pytest.mark.parametrize(("name", "gradient_steps"), [("sac", 64), ("w4", 1)])
def test_both_sides_take_as_many_steps_on_as_many_weights(name, gradient_steps):
    config = learner_segments.configure(name, {"learner.device": "cpu"})
    spec, segments = learner_segments.load(name)
    Record.first(config, spec).schema.check(segments[0], int(segments[0]["valid"].sum()))
    ours, plain = trainer_for(config, spec), learner.PLAIN[name](config, spec, CPU)
    for trainer in (ours, plain):
        learner.Feeder(trainer, config, segments, CPU).update()

    optimizer = plain.critic_optimizer if name == "sac" else plain.optimizer
    counts = {float(array) for key, array in ours.save().items() if ".steps." in key}
    assert counts == {float(state["step"]) for state in optimizer.state.values()} == {gradient_steps}
    sizes = [sum(p.numel() for p in side.network.parameters() if p.ndim) for side in (ours, plain)]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("name", "found", "met"),
    [
        ("sac", {"ratio": 3.1}, True),
        ("sac", {"ratio": 2.9}, False),
        ("w4", {"mqrl": 101_000, "busy": 0.95}, True),
        ("w4", {"mqrl": 101_000, "busy": None}, False),
        ("w4", {"mqrl": 99_000, "busy": 0.95}, False),
    ],
)
def test_a_target_is_met_only_by_figures_that_were_measured(name, found, met):
    assert learner.target(name, found)[1] == met


def test_without_a_gpu_asking_for_one_names_the_fix(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert learner.main(["--device", "cuda"]) == 2
    assert "learner.device=auto" in capsys.readouterr().err
