"""Off-policy algorithms from a user's own file."""

import sys

import numpy as np
import onnxruntime
import pytest

import mqrl
from mqrl.algorithms import algorithm_of
from mqrl.run.configure import load_config, stored_config
from mqrl.run.stored.start import _require_fit
from mqrl.run.stored.versions import load_version
from tests.support.in_process import InProcessRun, first_record
from tests.support.runs import EXAMPLES
from tests.support.shell import settings

# Notes which process imports it, and kills the learner the first time that it makes the update KILL_AT.
WITNESS = """
import os, signal, sys
from pathlib import Path

print(sys.orig_argv[-1], file=Path("importers").open("a"))
_update = {trainer}.update

def update(self, segments, updates, steps):
    charts = _update(self, segments, updates, steps)
    if str(updates) == os.environ.get("KILL_AT") and not Path("killed").exists():
        Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return charts

{trainer}.update = update
"""
SMALL = settings(
    "staleness.lockstep=true", "collector.count=1", "collector.envs=4", "collector.segment_steps=32",
    "algo.warmup_steps=256", "algo.samples_per_step=4", "checkpoint.every_s=0.05", "eval.episodes=2",
)  # fmt: skip


def write(folder, example, more="", *changes):
    text = (EXAMPLES / f"{example}.py").read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (file := folder / f"{example}.py").write_text(text + more)
    return file


def weights(shell, run):
    return {name: x.tobytes() for name, x in load_version(shell.open(run)[0], "latest")[1].items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "name", "trainer", "target", "importers"),
    [
        ("dpg", "Dpg", "Dpg", "Pendulum-v1", {"learner"}),
        ("qr_dqn", "QrDqn", "Trainer", "CartPole-v1", {"learner", "collector", "evaluator"}),
    ],
)
def test_it_survives_a_kill_bit_for_bit_and_only_its_own_actor_needs_its_file(
    shell, example, name, trainer, target, importers
):
    file = write(shell.folder, example, WITNESS.format(trainer=trainer))
    train = ["train", target, "--algo", f"{file.name}:{name}", "--steps", 2500, *SMALL, "--json"]
    status = shell.run(*train, "--run", "killed", KILL_AT="12").json
    assert (shell.folder / "killed").exists()
    assert status["replay"]["gradient_steps"] > 50
    assert (
        set((shell.folder / "importers").read_text().split()) & {"learner", "collector", "evaluator"}
        == importers
    )
    shell.run(*train, "--run", "calm", "--set", "eval.enabled=false")
    assert weights(shell, "killed") == weights(shell, "calm")

    file.unlink()
    load = shell.spawn(
        sys.executable, "-c", "import mqrl, sys; mqrl.load('calm'); print('torch' in sys.modules)"
    )
    if "collector" in importers:
        assert "There is no file 'qr_dqn.py'" in load.ends(1).err
    else:
        assert load.ends().out == "False\n"
    assert shell.run("versions", "--run", "calm", "--json").json


@pytest.mark.parametrize(("worst_share", "action"), [(1.0, 1), (0.25, 0)])
def test_its_own_actor_decides_how_it_acts(tmp_path, worst_share, action):
    gamble = """
import gymnasium as gym

class Gamble(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.choice([-1.0, 3.0]) if action else 0.25, True, False, {}
"""
    file = write(tmp_path, "qr_dqn", gamble)
    given = {
        "algo.worst_share": worst_share,
        "algo.warmup_steps": 500,
        "algo.lr": 0.01,
        "network.hidden": [16],
    }
    run = InProcessRun(load_config(f"{file}:Gamble", {"algo.name": f"{file}:QrDqn", **given})).train_to(1200)
    assert run.policy().act(0)[0] == action
    with pytest.raises(mqrl.BadInput, match="Only its trainer knows the values"):
        run.policy().value(0)


@pytest.mark.slow
def test_an_export_acts_as_its_own_actor_or_is_refused(cli, tmp_path):
    file = write(tmp_path, "qr_dqn")
    assert cli("train", "CartPole-v1", "--algo", f"{file}:QrDqn", "--steps", 1000, *SMALL).status == 0
    assert cli("export", "own.onnx").status == 0
    obs = np.random.default_rng(0).normal(0, 0.5, (60, 4)).astype(np.float32)
    (actions,) = onnxruntime.InferenceSession("own.onnx").run(None, {"obs": obs})
    policy = mqrl.load()
    assert actions.tolist() == [policy.act(row)[0] for row in obs]

    network = policy._record.algorithm.trainer_class().Network
    del network.greedy
    refused = cli("export", "wrong.onnx")
    assert (refused.status, "would not act as its actor does" in refused.err) == (2, True)
    assert not (tmp_path / "wrong.onnx").exists()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (("(mqrl.ReplaySettings)", "(mqrl.AlgoSettings)"), "mqrl.ReplaySettings as Settings"),
        (("def learn(", "def train("), "with a `learn` method"),
        (("def act(", "def greedy("), "Name a subclass of mqrl.OffPolicyAlgorithm"),
        (("def act(", "def features("), "Name a subclass of mqrl.OffPolicyAlgorithm"),
        (("head = nn", "self.policy = head = nn"), "Name a subclass of mqrl.OffPolicyAlgorithm"),
        (("len(spec.discrete_sizes)", "spec.continuous_size"), "Dpg needs Box actions"),
        (('"error": error, ', ""), "must return an `error` for each sample"),
        (("self.critic", "self.judge"), "no module named `critic`"),
    ],
)
def test_a_mistake_in_it_is_named(tmp_path, change, complaint):
    file = write(tmp_path, "dpg", "", change)
    with pytest.raises(mqrl.BadInput, match=complaint):
        InProcessRun(load_config("Pendulum-v1", {"algo.name": f"{file}:Dpg", "algo.warmup_steps": 0})).train(
            1
        )


def test_a_run_cannot_change_the_kind_of_its_algorithm(tmp_path):
    file = write(tmp_path, "dpg")
    stored = load_config("Pendulum-v1", {"algo.name": f"{file}:Dpg"})
    plain = stored.model_copy(update={"plugin": None})
    with pytest.raises(mqrl.BadInput, match="cannot change once a run is recorded:\n  plugin"):
        load_config("Pendulum-v1", {}, plain)


def test_several_agents_swap_its_policies_and_repeat_after_a_restart():
    given = {"algo.name": f"{EXAMPLES}/qr_dqn.py:QrDqn", "algo.warmup_steps": 0, "algo.samples_per_step": 2}
    given |= {"policies.all.agents": "*", "policies.all.separate": True, "policy_map.capacity": 1}
    run = InProcessRun(load_config("tests.support.multiagent_envs:Cues", given))
    assert run.train(2)["swaps"] > 0
    checkpoint, segment = run.checkpoint(), run.collect()
    run.update(segment)
    expected = run.version()
    run.restart(checkpoint)
    run.update(segment)
    np.testing.assert_equal(run.version(), expected)


def test_an_on_policy_trainer_that_draws_from_torch_repeats_after_a_restart(tmp_path):
    file = write(tmp_path, "a2c", "import torch", ("- s.entropy * entropy", "- torch.rand(()) * entropy"))
    run = InProcessRun(load_config("CartPole-v1", {"algo.name": f"{file}:A2c"}))
    run.train(1)
    checkpoint, segment = run.checkpoint(), run.collect()
    run.update(segment)
    expected = run.version()
    run.restart(checkpoint)
    run.update(segment)
    np.testing.assert_equal(run.version(), expected)


def test_collectors_run_the_forward_pass_of_an_algorithms_own_network(tmp_path):
    own = "def forward(self, obs, state):\n            out, state = super().forward(obs, state)\n"
    own += "            return out + 100 * (torch.arange(out.shape[1]) >= self.settings.quantiles), state\n\n"
    file = write(tmp_path, "qr_dqn", "", ("def greedy(", f"{own}        def greedy("))
    policy = InProcessRun(load_config("CartPole-v1", {"algo.name": f"{file}:QrDqn"})).policy()
    assert {int(policy.act(obs)[0]) for obs in np.random.default_rng(0).normal(0, 1, (30, 4))} == {1}


def test_its_own_defaults_rate_and_fixed_settings_are_heeded(tmp_path):
    more = 'Dpg.Settings.defaults = {"network": {"hidden": [8]}}\nDpg.network_settings = ("noise",)\n'
    file = write(tmp_path, "dpg", more, ("critic=True", "critic=True, lr=0.0"))
    config = load_config("Pendulum-v1", {"algo.name": f"{file}:Dpg", "algo.warmup_steps": 0})
    assert (config.network.hidden, config.network.activation, config.staleness.max_lag) == (
        [8],
        "relu",
        10**6,
    )
    before = (run := InProcessRun(config)).state()
    run.train(1)
    moved = {name for name, array in run.state().items() if not np.array_equal(array, before[name])}
    assert ("policy.weight" in moved, "critic.head.0.weight" in moved) == (True, False)
    with pytest.raises(mqrl.BadInput, match="cannot change once a run is recorded:\n  algo.noise"):
        load_config("Pendulum-v1", {"algo.noise": 0.5}, config)


def test_a_file_that_no_longer_has_a_setting_of_the_run_is_named(tmp_path):
    table = load_config("CartPole-v1", {"algo.name": f"{EXAMPLES}/qr_dqn.py:QrDqn"}).table()
    table["algo"]["removed"] = 1
    with pytest.raises(
        mqrl.BadInput, match="do not fit .*QrDqn as it is now. There is no setting 'algo.removed'"
    ):
        algorithm_of(stored_config(table))


def test_only_a_replay_ties_starting_weights_to_a_reward_scale_and_a_users_algorithm_to_itself(tmp_path):
    def policy(algo):
        return first_record(load_config("Pendulum-v1", {"algo.name": algo})).policy()

    scaled = write(tmp_path, "a2c", "", ("decay: float", "reward_scale: float = 0.1\n        decay: float"))
    _require_fit("there", policy("ppo"), policy(f"{scaled}:A2c"))
    file = write(tmp_path, "dpg", "class Other(Dpg): ...")
    _require_fit("there", policy(f"{EXAMPLES}/dpg.py:Dpg"), policy(f"{file}:Dpg"))
    with pytest.raises(mqrl.BadInput, match="another kind of network"):
        _require_fit("there", policy(f"{file}:Other"), policy(f"{file}:Dpg"))
