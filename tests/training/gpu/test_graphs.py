"""Steps that are captured and replayed, against the plain path."""

import pytest
import torch

from mqrl.nets import encoders
from mqrl.training.gpu import device as tuning
from mqrl.training.gpu import runner
from mqrl.training.process_group import ALONE
from tests.support.small_runs import assert_same_tensors, small_run
from tests.training.gpu.runs import NAMES, make_run, trainer_of
from tests.training.gpu.tape import TapeGraphs


@pytest.fixture
def pair(monkeypatch):
    """A plain run, and one with graphs."""
    monkeypatch.setattr(encoders._Tanh, "forward", lambda self, x: x.tanh())  # as on a GPU
    monkeypatch.setattr(tuning, "use_numpy", lambda network: None)

    def make(name, **settings):
        plain = make_run(name, **settings)
        monkeypatch.setattr(tuning, "graphs_for", lambda *_: TapeGraphs())
        return plain, make_run(name, **settings)

    return make


def assert_in_step(plain, graphed, segments):
    for segment in segments:
        theirs, ours = ({k: float(v) for k, v in run.update(segment).items()} for run in (plain, graphed))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4, nan_ok=True)
    assert_same_tensors(trainer_of(graphed).save(), trainer_of(plain).save(), atol=2e-5)


@pytest.mark.parametrize("name", NAMES)
def test_replayed_steps_are_the_plain_ones(pair, name):
    plain, graphed = pair(name)
    assert_in_step(plain, graphed, (plain.collect() for _ in range(10)))
    assert trainer_of(graphed)._runner.replays >= 4


@pytest.mark.parametrize("name", ["ppo", "impala with a gru"])
def test_short_segments_and_ones_with_too_few_steps_to_split_are_learned_alike(pair, name):
    plain, graphed = pair(name)

    def segments():
        for n in range(15):
            segment = plain.collect(steps=2 if n % 3 == 1 else None)
            if n % 3 == 2:
                segment["valid"] = segment["valid"].copy()
                segment["valid"][1:] = segment["valid"][:, 2:] = False
                segment["valid"][0, :2] = True
            yield segment

    assert_in_step(plain, graphed, segments())
    assert len(graphed.trainer._runner._captured) == 3


def test_a_restored_checkpoint_reaches_a_graph_that_was_captured_before(pair):
    plain, graphed = pair("ppo")
    segment = plain.collect()
    for _ in range(5):
        graphed.update(segment)
    graphed.learner.restore(plain.checkpoint())
    assert_in_step(plain, graphed, [segment])


def test_a_capture_that_fails_halfway_costs_only_speed(pair, caplog):
    plain, graphed = pair("sac")
    critic = graphed.trainer.optimizers["critic"]
    apply = critic.apply
    critic.apply = lambda *arguments: (apply(*arguments), critic.grad_norm.item())
    assert_in_step(plain, graphed, (plain.collect() for _ in range(8)))
    assert graphed.trainer._runner.replays == 0
    (message,) = caplog.messages
    assert "without CUDA graphs" in message
    assert "not permitted when stream is capturing" in message


def test_shapes_beyond_the_limit_run_plainly(pair, monkeypatch):
    monkeypatch.setattr(runner, "MAX_GRAPHS", 1)
    plain, graphed = pair("ppo in one step")
    assert_in_step(plain, graphed, (plain.collect(steps=1 + n % 2) for n in range(10)))
    assert len(graphed.trainer._runner._captured) == 1


def test_a_trainer_that_takes_another_policys_settings_leaves_its_graphs(pair):
    plain, graphed = pair("sac")
    assert_in_step(plain, graphed, (plain.collect() for _ in range(5)))
    config = make_run("sac", algo__critic_lr=0.005).config
    for run in (plain, graphed):
        run.trainer.adopt(config)
    assert_in_step(plain, graphed, [plain.collect()])


@pytest.mark.parametrize(
    "own",
    [{"algo": "examples/a2c.py:A2c"}, {"network__encoder": "examples/fourier_encoder.py:Fourier"}],
    ids=["algorithm", "encoder"],
)
def test_a_users_code_is_never_captured(monkeypatch, own):
    monkeypatch.setattr(tuning, "graphs_for", lambda *_: TapeGraphs())
    monkeypatch.setattr("tests.support.small_runs._ON_POLICY", {})
    assert small_run("Features", **own).trainer._runner.graphs is None
    assert small_run("Features").trainer._runner.graphs is not None


@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.parametrize("change", ["join", "adopt"])
def test_cudnn_searches_for_kernels_only_while_batches_are_padded(pair, monkeypatch, name, change):
    run, searched = pair(name)[1], []
    trainer, draw = run.trainer, runner.Runner.tensors
    monkeypatch.setattr(
        runner.Runner, "tensors", lambda *a: searched.append(torch.backends.cudnn.benchmark) or draw(*a)
    )
    run.train(4)
    assert set(searched) == {True}
    searched.clear()
    trainer.join(ALONE) if change == "join" else trainer.adopt(run.config)
    run.train(2)
    assert set(searched) == {False}


def test_late_priorities_have_all_arrived_when_an_update_ends():
    run = small_run("Features", "sac", algo__prioritized=True, algo__samples_per_step=1)
    trainer, seen = run.trainer, []
    trainer._priority_delay = 2
    sample, reprioritize = trainer.replay.sample, trainer.replay.reprioritize

    def sampled(*arguments):
        seen.append(("sample", (drawn := sample(*arguments)).row.tolist()))
        return drawn

    trainer.replay.sample = sampled
    trainer.replay.reprioritize = lambda *both: (seen.append(("set", both[0].tolist())), reprioritize(*both))
    run.train(1)
    assert [what for what, _ in seen] == ["sample"] * 3 + ["set", "sample"] + ["set"] * 3
    assert [rows for what, rows in seen if what == "set"] == [r for what, r in seen if what == "sample"]
