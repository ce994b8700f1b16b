"""The fast forms against slow ones that are written as in the papers."""

import functools

import numpy as np
import pytest
import torch

from mqrl.training.optimizer import Optimizer
from mqrl.training.returns import discounted_sum, gae, project, vtrace

LENGTHS = [1, 2, 3, 7, 8, 9, 33]


def steps(length):
    """reward, discount, continues, value, next value and ratio, each [length, 4]."""
    rng = np.random.default_rng(length)
    reward, value, last_value, log_ratio = rng.normal(size=(4, length, 4))
    terminated, truncated = rng.random((2, length, 4)) < 0.1
    continues = ~(terminated | truncated)
    continues[-1] = False
    next_value = np.where(continues, np.roll(value, -1, axis=0), last_value)
    return reward, 0.9 * ~terminated, continues, value, next_value, np.exp(log_ratio)


def rest_of_episode(continues, t, b):
    return range(t, t + 1 + int(np.argmin(continues[t:, b])))


@pytest.mark.parametrize("length", LENGTHS)
def test_discounted_sum_is_the_plain_recursion(length):
    x, factor = np.random.default_rng(0).random((2, length, 3))
    expected = x.copy()
    for t in reversed(range(length - 1)):
        expected[t] += factor[t] * expected[t + 1]
    given = torch.tensor(x), torch.tensor(factor)
    np.testing.assert_allclose(discounted_sum(*given), expected)
    np.testing.assert_array_equal(torch.stack(given), [x, factor])


@pytest.mark.parametrize("decay", [0, 0.7, 1])
@pytest.mark.parametrize("length", LENGTHS)
def test_gae_is_the_decayed_sum_of_the_episodes_errors(length, decay):
    reward, discount, continues, value, next_value, _ = data = steps(length)
    error, expected = reward + discount * next_value - value, np.zeros_like(value)
    for t, b in np.ndindex(value.shape):
        expected[t, b] = sum((0.9 * decay) ** (k - t) * error[k, b] for k in rest_of_episode(continues, t, b))
    np.testing.assert_allclose(gae(*map(torch.tensor, data[:5]), decay), expected)


@pytest.mark.parametrize(("decay", "max_rho", "max_c"), [(1, 1, 1), (1, 3, 1.5), (0.6, 2, 1)])
@pytest.mark.parametrize("length", LENGTHS)
def test_vtrace_is_equation_one_of_the_paper(length, decay, max_rho, max_c):
    reward, discount, continues, value, next_value, ratio = data = steps(length)
    rho, c = np.minimum(ratio, max_rho), decay * np.minimum(ratio, max_c)
    error, v = rho * (reward + discount * next_value - value), value.copy()
    for t, b in np.ndindex(value.shape):
        for k in rest_of_episode(continues, t, b):
            v[t, b] += 0.9 ** (k - t) * c[t:k, b].prod() * error[k, b]
    v_next = np.where(continues, decay * np.roll(v, -1, axis=0) + (1 - decay) * next_value, next_value)
    target, advantage = vtrace(*map(torch.tensor, data), decay=decay, max_rho=max_rho, max_c=max_c)
    np.testing.assert_allclose(target, v)
    np.testing.assert_allclose(advantage, rho * (reward + discount * v_next - value))


def test_on_policy_vtrace_is_gae():
    *data, ratio = map(torch.tensor, steps(20))
    target, advantage = vtrace(*data, torch.ones_like(ratio), decay=0.8)
    np.testing.assert_allclose(advantage, gae(*data, 0.8))
    np.testing.assert_allclose(target, data[3] + advantage)


def test_shapes_that_would_broadcast_are_refused():
    reward, *rest = map(torch.tensor, steps(4)[:5])
    with pytest.raises(ValueError, match="equal"):
        gae(reward[:, :1], *rest, 0.9)


@pytest.mark.parametrize("atoms", [2, 5, 51])
def test_the_projection_is_equation_seven_of_the_paper(atoms):
    rng, (support, gap) = np.random.default_rng(atoms), np.linspace(-3, 5, atoms, retstep=True)
    values = np.concatenate([rng.normal(1, 4, (6, atoms)), [support, support + gap, np.full(atoms, 5)]])
    probabilities, expected = rng.dirichlet(np.ones(atoms), len(values)), np.zeros_like(values)
    for n, i, j in np.ndindex(len(values), atoms, atoms):
        nearness = 1 - abs(min(max(values[n, j], -3), 5) - support[i]) / gap
        expected[n, i] += max(nearness, 0) * probabilities[n, j]
    found = project(*map(torch.tensor, (values, probabilities, support)))
    np.testing.assert_allclose(found, expected, atol=1e-12)


def model():
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    return torch.nn.Sequential(conv, torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(12, 1))


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "rmsprop": functools.partial(torch.optim.RMSprop, eps=1e-5),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("max_norm", [0.1, 3, 1e9])
def test_an_optimiser_is_torchs_with_clipping_and_leaves_out_broken_steps(max_norm, kind):
    ours, theirs = model(), model()
    optimizer = Optimizer(ours.named_parameters(), max_norm, kind=kind)
    reference = OPTIMIZERS[kind](theirs.parameters())
    for step, weight in enumerate([1, 30, np.nan, 0.1, 5, np.inf, 1, 100]):
        x, lr = torch.randn(5, 2, 3, 3), 0.01 / (1 + step)
        optimizer.step(weight * ours(x).square().mean(), lr)
        if np.isfinite(weight):
            reference.zero_grad()
            (weight * theirs(x).square().mean()).backward()
            torch.testing.assert_close(
                optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm)
            )
            reference.param_groups[0]["lr"] = lr
            reference.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)
    assert optimizer.skipped == 2
