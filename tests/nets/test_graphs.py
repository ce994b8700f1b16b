import numpy as np
import pytest
import torch
from gymnasium import spaces

from mqrl.acting import forward as graph
from mqrl.acting.actor import Actor
from mqrl.acting.forward import OnnxForward
from mqrl.algorithms import algorithm_of
from mqrl.algorithms.dqn.actor import QActor
from mqrl.envs.batch import leaf_value
from mqrl.envs.describe import describe
from mqrl.errors import MqrlError
from mqrl.nets import export as exporter
from mqrl.nets.export import export_graphs
from mqrl.nets.network import TorchForward, as_tensor, is_acting
from mqrl.run.configure import load_config
from tests.support.known_answers import SPACES, box
from tests.support.parts import network_for

torch.set_num_threads(1)

MIXED = spaces.Tuple([spaces.MultiDiscrete([2, 3]), box(2, low=-1, high=1)])
FLAT = [
    "discrete of 300", "multi-discrete 2x2", "multi-binary 2x3", "float64", "scalar", "float16", "integers",
    "bools", "unbounded", "unbounded integers", "nested",
]  # fmt: skip


class Normalised(torch.nn.Module):
    """With a buffer, an integer tensor and a layer that it uses twice."""

    def __init__(self, shapes, settings):
        super().__init__()
        self.register_buffer("mix", torch.randn(shapes["obs"][0], 4))
        self.norm, self.first = torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
        self.again = self.first

    def forward(self, inputs):
        return self.again(self.first(self.norm(inputs["obs"] @ self.mix)).sin())


def net_spec_of(space, action=MIXED, algo="ppo", **settings):
    network = {"hidden": [8, 5], "memory_size": 6, **settings.pop("network", {})}
    config = load_config("Own-v0", {"algo": {"name": algo, **settings}, "network": network})
    return algorithm_of(config).network_spec(describe(SPACES[space], action))


def exported(net_spec, **options):
    return OnnxForward(net_spec, export_graphs(net_spec, network_for(net_spec)), **options)


def version(net_spec, seed):
    """A network that the export never saw, and its weights."""
    torch.manual_seed(seed)
    network = network_for(net_spec).eval().requires_grad_(False)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point() and tensor.numel():
            tensor += torch.randn_like(tensor) / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.2
    return network, {name: array.copy() for name, array in network.arrays().items() if is_acting(name)}


def observations(net_spec, space, count):
    SPACES[space].seed(count)
    samples = [SPACES[space].sample() for _ in range(count)]
    return [np.stack([leaf_value(leaf, x) for x in samples]) for leaf in net_spec.env.observation.leaves]


@pytest.mark.parametrize(
    ("space", "network"),
    [
        *((space, {}) for space in FLAT),
        *((space, {}) for space in ("48x64x3", "3x48x64", "4x48x64x3", "5x5x12", "10x10x4")),
        *(("nested", {"memory": memory}) for memory in ("gru", "lstm")),
        *(("camera and joints", {"memory": memory}) for memory in ("none", "gru", "lstm")),
        ("10x10x4", {"encoder": "resnet"}),
        ("48x64x3", {"encoder": "small", "image_scale": "centered"}),
        ("10x10x4", {"encoder": "mlp", "activation": "relu"}),
        ("unbounded", {"normalize_obs": False, "hidden": []}),
        ("unbounded", {"encoder": f"{__file__}:Normalised", "memory": "gru"}),
    ],
    ids=lambda value: str(value).replace(__file__, ""),
)
def test_log_probabilities_are_torchs_for_each_version_mask_and_batch_size(space, network, monkeypatch):
    net_spec, rng = net_spec_of(space, network=network), np.random.default_rng(0)
    if not net_spec.custom:
        monkeypatch.setattr(exporter, "_by_capture", None)  # it would hide a fault of the quick way
    graphs = export_graphs(net_spec, network_for(net_spec))
    actors = [Actor(net_spec, OnnxForward(net_spec, graphs, fix=fix), rng) for fix in (False, True)]
    for count in (1, 7, 2):
        net, acting = version(net_spec, count)
        obs, mask = observations(net_spec, space, count), np.ones((count, 5), bool)
        mask[::2, 3] = False
        state = rng.standard_normal((count, net_spec.state_size), np.float32)
        out, next_state = net([as_tensor(leaf) for leaf in obs], as_tensor(state))
        for actor in actors:
            actor.load(acting)
            decision = actor.act(obs, mask, state)
            taken = map(as_tensor, (mask, decision.discrete, decision.continuous))
            assert decision.logp == pytest.approx(
                net.distribution(out, net.log_std, *taken)[0].numpy(), abs=1e-4
            )
            assert decision.state == pytest.approx(next_state.numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("algo", "space"), [("dqn", "nested"), ("rainbow", "nested"), ("rainbow", "10x10x4")]
)
def test_q_values_are_torchs_under_each_segments_noise(algo, space):
    net_spec = net_spec_of(space, spaces.Discrete(4), algo)
    forwards = (exported(net_spec), TorchForward(network_for(net_spec)))
    actors = [QActor(net_spec, forward, np.random.default_rng(0)) for forward in forwards]
    obs, seen = observations(net_spec, space, 3), []
    for actor in actors:
        actor.load(version(net_spec, 1)[1])
    for _ in range(2):
        for actor in actors:
            actor.begin(0, 1)
        ours, theirs = (actor.value(obs, None) for actor in actors)
        assert ours == pytest.approx(theirs, abs=1e-4)
        seen.append(ours.tolist())
    assert (seen[0] != seen[1]) == (algo == "rainbow")


@pytest.mark.parametrize(
    ("algo", "space", "action"),
    [("sac", "unbounded", MIXED[1]), ("td3", "camera and joints", MIXED), ("ddpg", "nested", MIXED)],
)
def test_critics_give_torchs_values_for_first_priorities(algo, space, action):
    net_spec = net_spec_of(space, action, algo, prioritized=True)
    forward, (net, acting) = exported(net_spec), version(net_spec, 1)
    forward.load(acting)
    obs, state = observations(net_spec, space, 4), np.zeros((4, 0), np.float32)
    whole = np.random.default_rng(0).random(
        (4, net_spec.env.logits + net_spec.env.continuous_size), np.float32
    )
    assert forward.q(obs, whole) == pytest.approx(TorchForward(net).q(obs, whole), abs=1e-4)
    assert forward(obs, state)[0] == pytest.approx(TorchForward(net)(obs, state)[0], abs=1e-4)


def test_a_search_gets_torchs_logits_and_value_from_a_tower():
    board, network = spaces.Box(0, 1, (4, 6, 7)), {"encoder": "tower"}
    config = load_config("Own-v0", {"algo": {"name": "alphazero"}, "network": network})
    net_spec = algorithm_of(config).network_spec(describe(board, spaces.Discrete(7)))
    forward, (net, acting) = exported(net_spec), version(net_spec, 1)
    forward.load(acting)
    inputs = [np.random.default_rng(0).random((5, 4, 6, 7), np.float32)], np.zeros((5, 0), np.float32)
    out = forward(*inputs)[0]
    assert out.shape == (5, 7 + 1)
    assert out == pytest.approx(TorchForward(net)(*inputs)[0], abs=1e-4)


def test_a_critics_graph_needs_only_what_its_collectors_are_sent():
    net_spec = net_spec_of("unbounded", MIXED[1], "sac", prioritized=False)
    graphs = export_graphs(net_spec, network_for(net_spec))
    assert graphs.q is None
    assert not [name for name in graphs.act.weights if name.startswith("critic")]


def test_a_graph_holds_no_weights_and_no_path():
    net_spec = net_spec_of("48x64x3")
    act = export_graphs(net_spec, network_for(net_spec)).act
    assert len(act.fed + act.fixed) < 20_000
    assert b"site-packages" not in act.fed + act.fixed


def test_weights_are_fixed_only_once_they_have_lasted(monkeypatch):
    net_spec = net_spec_of("unbounded")
    forward, acting = exported(net_spec), version(net_spec, 1)[1]
    inputs, sessions, clock = (
        (observations(net_spec, "unbounded", 2), np.zeros((2, 0))),
        [],
        iter(range(10**6)),
    )
    monkeypatch.setattr(graph.time, "thread_time", lambda: next(clock) / 1000)  # 1 ms for each pass
    monkeypatch.setattr(
        graph, "open_session", lambda *a, real=graph.open_session: sessions.append(1) or real(*a)
    )

    def sessions_for(calls):
        sessions.clear()
        forward.load(acting)
        for _ in range(calls):
            forward(*inputs)
        return len(sessions)

    assert [sessions_for(calls) for calls in (1, 1, 1, 20, 1, 1, 1)] == [0, 0, 0, 1, 1, 0, 0]


def test_a_built_in_network_is_exported_by_a_torch_that_no_longer_traces(monkeypatch):
    monkeypatch.setattr(exporter, "_by_tracing", None)
    net_spec = net_spec_of("camera and joints", network={"memory": "lstm"})
    forward, (net, acting) = exported(net_spec), version(net_spec, 1)
    forward.load(acting)
    inputs = observations(net_spec, "camera and joints", 4), np.ones((4, net_spec.state_size), np.float32)
    assert forward(*inputs)[0] == pytest.approx(TorchForward(net)(*inputs)[0], abs=1e-4)


def test_a_branch_on_values_is_refused_and_not_frozen_into_the_graph():
    net_spec = net_spec_of("unbounded", network={"encoder": "tests.nets.branching:Branching"})
    with pytest.raises(Exception, match="data-dependent"):
        export_graphs(net_spec, network_for(net_spec))


def test_a_graph_that_differs_from_torch_is_refused(monkeypatch):
    def with_another_activation(*args, real=exporter._by_tracing):
        model = real(*args)
        next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
        return model

    for name in ("_by_tracing", "_by_capture"):
        monkeypatch.setattr(exporter, name, with_another_activation)
    with pytest.raises(ValueError, match="different results"):
        exported(net_spec_of("unbounded"))


@pytest.mark.parametrize(
    ("action", "operator", "wrong"), [(MIXED[0], "ArgMax", "ArgMin"), (MIXED[1], "Tanh", "Sigmoid")]
)
def test_a_whole_policy_that_differs_from_torch_is_refused(action, operator, wrong, monkeypatch):
    def with_another_operator(*args, real=exporter._by_capture):
        model = real(*args)
        [node for node in model.graph.node if node.op_type == operator][-1].op_type = wrong
        return model

    monkeypatch.setattr(exporter, "_by_capture", with_another_operator)
    net_spec = net_spec_of("unbounded", action)
    with pytest.raises(MqrlError, match="different results"):
        exporter.to_onnx(net_spec, version(net_spec, 1)[0], {})
