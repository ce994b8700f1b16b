import importlib.util
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import mqrl
from tests.support.runs import ENVS, dice_run, random_weights, record_run, store_version
from tests.support.scheduling import slow_except

ODD_BOX = Box(np.float32([10, -0.01, 3, -np.inf, 2]), np.float32([12, 0.03, 3, np.inf, np.inf]))
NESTED = Dict(
    camera=Box(0, 255, (40, 36, 3), np.uint8),
    board=Box(0, 1, (5, 5, 2), bool),
    parts=Tuple([Discrete(4, start=-2), MultiDiscrete([[2, 3]], start=[[1, -1]]), MultiBinary([2, 2])]),
    level=Box(-3, 3, (), np.float64),
    ticks=Box(0, 3, (2,), np.uint16),
)
MIXED = Dict(
    gear=Discrete(4, start=-1),
    rest=Tuple(
        [
            MultiDiscrete([[3, 2], [2, 4]], start=[[1, -5], [0, 7]]),
            MultiBinary([2, 3]),
            ODD_BOX,
            Box(-0.1, 0.7, (), np.float64),
            Box(-4, 4, (2,), np.int32),
        ]
    ),
)
BOUNDS = {"algo.action_bounds": [-2, 5]}
CASES = {
    "MLP with a mask in info": (Box(-3, 3, (4,), np.float64), Discrete(5, start=3), {}, True),
    "GRU from shape () to Box": (Box(-3, 3, ()), ODD_BOX, {"network.memory": "gru"}, False),
    "ResNet": (
        Box(0, 255, (2, 8, 8), np.uint8),
        Box(-np.inf, np.inf, (1,)),
        {"network.encoder": "resnet"},
        False,
    ),
    "nested spaces with CNNs, LSTM and masks": (NESTED, MIXED, {"network.memory": "lstm"}, True),
    "dqn with a mask": (Box(-3, 3, (4,)), Discrete(5, start=3), {"algo.name": "dqn"}, True),
    "rainbow on a board": (NESTED["board"], Discrete(9), {"algo.name": "rainbow"}, True),
    "ddpg with drifting noise": (
        Box(-3, 3, ()),
        ODD_BOX,
        {"algo.name": "ddpg", "algo.noise": "ou", **BOUNDS},
        False,
    ),
    "td3 with mixed actions": (NESTED["parts"], MIXED, {"algo.name": "td3", **BOUNDS}, True),
    "sac": (Box(-3, 3, (4,)), ODD_BOX, {"algo.name": "sac", **BOUNDS}, False),
    "ars, linear": (Box(-3, 3, (4,)), MIXED, {"algo.name": "ars"}, True),
}


def named(prefix, value):
    if not isinstance(value, dict | tuple):
        return {prefix: np.asarray(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in named(f"{prefix}.{key}", item).items()}


@pytest.mark.parametrize(
    "case", slow_except(CASES, "MLP with a mask in info", "GRU from shape () to Box", "sac")
)
def test_the_export_acts_as_the_loaded_policy_does(cli, case):
    observation, action, settings, masked = CASES[case]
    info = {"action_mask": []} if masked else {}
    objects, record = record_run("runs", "run", "Own-v0", observation, action, settings, info)
    store_version(objects, 1, random_weights(record))
    ended = cli("export", "out/policy.onnx", "--json")
    assert (ended.status, ended.err) == (0, "")
    assert [file.name for file in Path("out").iterdir()] == ["policy.onnx"]

    session, policy = onnxruntime.InferenceSession("out/policy.onnx"), mqrl.load()
    for told, real in (("inputs", session.get_inputs()), ("outputs", session.get_outputs())):
        assert [(p["name"], ["batch", *p["shape"]]) for p in ended.json[told]] == [
            (p.name, p.shape) for p in real
        ]
    observation.seed(0)
    rng, spec, seen = np.random.default_rng(0), record.spec, set()
    for count in (1, 7):
        states, state = [None] * count, np.zeros((count, record.net_spec.state_size), np.float32)
        for _ in range(5):
            obs, masks = [observation.sample() for _ in range(count)], rng.random((count, spec.logits)) < 0.5
            for n, start in enumerate(np.cumsum(spec.discrete_sizes) - spec.discrete_sizes):
                masks[np.arange(count), start + rng.integers(spec.discrete_sizes[n], size=count)] = True
            feed = {name: np.stack([named("obs", o)[name] for o in obs]) for name in named("obs", obs[0])}
            feed |= ({"action_mask": masks} if masked else {}) | ({"state": state} if state.size else {})
            found = dict(zip([p.name for p in session.get_outputs()], session.run(None, feed), strict=True))
            state = found.pop("next_state", state)
            for n in range(count):
                wanted, states[n] = policy.act(obs[n], states[n], masks[n] if masked else None)
                assert found.keys() == named("action", wanted).keys()
                for name, value in named("action", wanted).items():
                    np.testing.assert_allclose(found[name][n], value, rtol=1e-4, atol=1e-4, strict=True)
                assert action.contains(spec.action.join([values[n, ...] for values in found.values()]))
                seen.add(str(wanted))
    assert len(seen) >= 4


def test_an_encoder_that_cannot_be_exported_is_named_and_the_old_file_stays(cli):
    dice_run("runs", {"network.encoder": f"{ENVS}:branching_encoder"})
    Path("policy.onnx").write_text("old")
    ended = cli("export", "policy.onnx", "--json")
    assert (ended.status, ended.out) == (2, "")
    assert "branching_encoder cannot be exported" in ended.err
    assert len(ended.err.splitlines()) == 2
    assert Path("policy.onnx").read_text() == "old"
    assert sorted(file.name for file in Path().iterdir()) == ["policy.onnx", "runs"]


def test_the_export_shows_its_ports_and_holds_no_path_of_this_machine(cli, docking):
    ended = cli("export", "policy.onnx", "--store", docking)
    assert [" ".join(line.split()) for line in ended.out.splitlines()[1:]] == [
        "input obs.position float32 [batch, 2]",
        "input obs.velocity float32 [batch, 2]",
        "output action float32 [batch, 2]",
    ]
    assert b".py" not in Path("policy.onnx").read_bytes()
    about = {pair.key: pair.value for pair in onnx.load("policy.onnx").metadata_props}
    assert about["mqrl.version"] == str(mqrl.load(store=docking).version)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["policy.pt"], "must end in .onnx"),
        (["policy.onnx", "--version", "9"], "It has: 1."),
        (["a file/policy.onnx"], "Cannot write"),
    ],
)
def test_a_bad_export_is_refused(cli, words, complaint):
    dice_run("runs")
    Path("a file").touch()
    ended = cli("export", *words)
    assert ended.status == 2
    assert complaint in ended.err


def test_a_missing_exporter_is_named(cli, monkeypatch):
    dice_run("runs")
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnx" else real(name))
    ended = cli("export", "policy.onnx")
    assert ended.status == 2
    assert "pip install" in ended.err
    assert "needs onnx" in ended.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "settings"),
    [
        (Tuple([MultiDiscrete([3, 2]), Box(-9, 9, (2,))]), {"network.memory": "gru"}),
        (Box(-1, 3, (2,)), {"algo.name": "sac"}),
    ],
    ids=["ppo", "sac"],
)
def test_an_export_that_samples_draws_as_the_policy_does(cli, action, settings):
    masked, count = isinstance(action, Tuple), 4000
    info = {"action_mask": np.ones(5)} if masked else None
    objects, record = record_run("runs", "dice", f"{ENVS}:Dice", Box(-3, 3, (2,)), action, settings, info)
    weights = random_weights(record)
    store_version(objects, 1, weights | {"policy.weight": weights["policy.weight"] / 4})
    assert cli("export", "policy.onnx", "--sample", "--json").json["sample"] is True

    obs, masks = np.ones((count, 2), np.float32), np.tile([True, False, True, True, True], (count, 1))
    inputs = {"obs": obs} | ({"action_mask": masks, "state": np.zeros((count, 64), "f")} if masked else {})
    session = onnxruntime.InferenceSession("policy.onnx")
    actions, _ = mqrl.load().act_batch(obs, masks=masks if masked else None, deterministic=False)
    theirs = np.hstack(actions if masked else [actions])
    ours, again = (np.hstack(session.run(None, inputs)[: 1 + masked]) for _ in range(2))
    assert not np.array_equal(ours, again)
    assert not (masked and (ours[:, 0] == 1).any())
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < 0.15 * theirs.std(0)).all()  # over six standard errors
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.15)


def test_a_policy_that_is_no_distribution_is_not_exported_to_sample(cli):
    dice_run("runs", {"algo.name": "dqn"})
    ended = cli("export", "policy.onnx", "--sample")
    assert (ended.status, "is for ppo, impala, a3c, sac." in ended.err) == (2, True)
