import numpy as np
import pytest
import torch
from gymnasium import spaces

from mqrl.acting.forward import NumpyForward
from mqrl.config.section import Settings
from mqrl.envs.batch import leaf_value
from mqrl.envs.describe import describe
from mqrl.nets.encoders import Core
from mqrl.nets.inputs import Inputs
from mqrl.nets.network import ActorCritic, Distribution, TorchForward, as_tensor, is_acting
from tests.support.known_answers import SPACES, box
from tests.support.parts import net_spec_for

torch.set_num_threads(1)

ACTION = spaces.Tuple([spaces.MultiDiscrete([2, 3]), box(2)])


def net_spec_of(observation, **settings):
    settings = {"hidden": [8, 5], "memory_size": 6, **settings}
    return net_spec_for(describe(observation, ACTION), **settings)


def scrambled(net_spec):
    """A network with no zeros or ones in it to hide a mistake."""
    torch.manual_seed(0)
    network = ActorCritic(net_spec)
    for tensor in network.state_dict().values():
        tensor += (0.3 if tensor.numel() < 500 else 0.01) * torch.randn_like(tensor)
    return network


def assert_same_steps(forward, network, net_spec, space):
    forward.load({name: array.copy() for name, array in network.arrays().items() if is_acting(name)})
    space.seed(0)
    state = np.zeros((3, net_spec.state_size), np.float32)
    their_state = torch.tensor(state)
    for _ in range(4):
        samples = [space.sample() for _ in range(3)]
        obs = [np.stack([leaf_value(leaf, x) for x in samples]) for leaf in net_spec.env.observation.leaves]
        for leaf in obs:
            if leaf.dtype.kind == "f":
                leaf[0] *= 100 if net_spec.settings.normalize_obs else 1  # beyond the normaliser's limit
        before = [array.copy() for array in (*obs, state)]
        out, new_state = forward(obs, state)
        for array, copy in zip((*obs, state), before, strict=True):
            np.testing.assert_array_equal(array, copy)
        with torch.no_grad():
            expected, their_state = network([as_tensor(leaf) for leaf in obs], their_state)
        state = new_state
        assert out.dtype == state.dtype == np.float32
        np.testing.assert_allclose(out, expected, rtol=1e-4, atol=2e-5)
        np.testing.assert_allclose(state, their_state, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("memory", ["none", "gru", "lstm"])
@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "tanh"},
        {"activation": "relu"},
        {"normalize_obs": False},
        {"hidden": []},
        {"layer_norm": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("space", ["unbounded", "scalar", "multi-discrete 2x2", "nested", "10x10x4"])
def test_numpy_computes_what_torch_does(space, settings, memory):
    net_spec = net_spec_of(SPACES[space], memory=memory, encoder="mlp", **settings)
    assert_same_steps(NumpyForward(net_spec), scrambled(net_spec), net_spec, SPACES[space])


@pytest.mark.parametrize(
    ("space", "encoder"), [("camera and joints", "auto"), ("10x10x4", "resnet"), ("5x5x12", "auto")]
)
def test_the_acting_part_is_all_that_a_torch_collector_needs(space, encoder):
    net_spec = net_spec_of(SPACES[space], encoder=encoder, memory="lstm")
    assert_same_steps(TorchForward(ActorCritic(net_spec)), scrambled(net_spec), net_spec, SPACES[space])


@pytest.mark.parametrize("memory", ["none", "gru"])
@pytest.mark.parametrize("settings", [{}, {"hidden": []}, {"layer_norm": True}], ids=str)
@pytest.mark.parametrize("space", ["unbounded", "nested", "camera and joints"])
def test_a_shift_of_the_inputs_mean_that_is_absorbed_changes_no_output(space, settings, memory):
    network = scrambled(net_spec := net_spec_of(SPACES[space], memory=memory, **settings))
    SPACES[space].seed(0)
    sample = SPACES[space].sample()
    obs = [np.stack([leaf_value(leaf, sample)]) for leaf in net_spec.env.observation.leaves]
    state = np.zeros((1, net_spec.state_size), np.float32)

    def outputs():
        return [*TorchForward(network)(obs, state)[0][0], network.estimate(obs, state)]

    before, old_mean = outputs(), network.inputs.mean.clone()
    network.inputs.mean += torch.linspace(0.5, 1, len(old_mean))
    assert outputs() != pytest.approx(before, abs=1e-3)
    network.absorb_shift(old_mean)
    assert outputs() == pytest.approx(before, abs=1e-4)


def test_images_are_scaled_and_read_channels_first_and_symbols_become_one_hot():
    net_spec = net_spec_of(spaces.Tuple([SPACES["4x48x64x3"], SPACES["multi-discrete with starts"]]))
    pixels = torch.zeros(1, 4, 48, 64, 3, dtype=torch.uint8)
    pixels[0, 2, 10, 20, 1] = 51
    inputs = Inputs(net_spec)
    inputs.range_0[1] = 1 / 255
    flat, (image,) = inputs([pixels, torch.tensor([[6, -1]])])
    assert flat.tolist() == [[0, 1, 1, 0, 0, 0]]
    assert image.nonzero().tolist() == [[0, 2 * 3 + 1, 10, 20]]
    assert image.max() == pytest.approx(0.2)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_core_is_torchs_own_cell_and_forgets_where_told(kind):
    torch.manual_seed(0)
    cell, core = (torch.nn.GRUCell if kind == "gru" else torch.nn.LSTMCell)(3, 4), Core(kind, 3, 4)
    # torch keeps an LSTM's candidate third and its output gate last.
    rows = [*range(12)] if kind == "gru" else [*range(8), *range(12, 16), *range(8, 12)]
    sides = {"input": "ih", "hidden": "hh"}
    core.load_state_dict(
        {f"{a}.{p}": getattr(cell, f"{p}_{b}")[rows] for a, b in sides.items() for p in ("weight", "bias")}
    )
    x, state = torch.randn(5, 2, 3), torch.randn(2, 4 if kind == "gru" else 8)
    keep = torch.ones(5, 2, dtype=torch.bool)
    keep[1, 0] = keep[3, 1] = False
    states = core.unroll(x, state, keep)
    for t in range(5):
        state = cell(x[t], state) if kind == "gru" else torch.cat(cell(x[t], state.chunk(2, dim=1)), dim=1)
        torch.testing.assert_close(states[t], state)
        state = state * keep[t, :, None]


def test_log_probabilities_and_entropy_are_those_of_torchs_distributions():
    torch.manual_seed(0)
    out, log_std, real = torch.randn(4, 3, 7, requires_grad=True), torch.randn(2), torch.randn(4, 3, 2)
    choice, mask = torch.randint(2, (4, 3, 2)), torch.ones(4, 3, 5, dtype=torch.bool)
    mask[::2, :, 4] = False
    logp, entropy = Distribution(describe(box(1), ACTION))(out, log_std, mask, choice, real)

    logits = out[..., :5].masked_fill(~mask, -torch.inf)
    first, second = (torch.distributions.Categorical(logits=part) for part in logits.split([2, 3], dim=-1))
    normal = torch.distributions.Normal(out[..., 5:], log_std.exp())
    chosen = first.log_prob(choice[..., 0]) + second.log_prob(choice[..., 1])
    torch.testing.assert_close(logp, chosen + normal.log_prob(real).sum(-1))
    torch.testing.assert_close(entropy, first.entropy() + second.entropy() + normal.entropy().sum(-1))
    (gradient,) = torch.autograd.grad((logp + entropy).sum(), out)
    assert gradient.isfinite().all()
    assert not gradient[::2, :, 4].any()


class OwnEncoder(torch.nn.Module):
    class Settings(Settings):
        width: int = 3

    def __init__(self, shapes, settings):
        super().__init__()
        self.shapes, self.layer = shapes, torch.nn.Linear(shapes["gear"][0], settings.width)

    def forward(self, inputs):
        self.inputs = inputs
        return self.layer(inputs["gear"])


def test_a_users_encoder_gets_its_settings_and_its_inputs_by_name():
    net_spec = net_spec_of(
        SPACES["camera and joints"], encoder=f"{__file__}:OwnEncoder", options={"width": 9}
    )
    network = ActorCritic(net_spec)
    camera = torch.full((1, 40, 40, 1), 255, dtype=torch.uint8)
    network([camera, torch.tensor([2]), torch.tensor([[1.0, 2, 3]])], torch.zeros(1, 0))
    own = network.encoder.module
    assert network.policy.in_features == 9
    assert own.shapes == {"camera": (1, 40, 40), "gear": (4,), "joints": (3,)}
    assert (own.inputs["gear"].tolist(), own.inputs["joints"].tolist()) == ([[0, 0, 1, 0]], [[1, 2, 3]])
    torch.testing.assert_close(own.inputs["camera"], torch.ones(1, 1, 40, 40))
