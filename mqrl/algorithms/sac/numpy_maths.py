"""The targets and gradients of `sac` with an MLP, as pure functions of named arrays, with no autograd.

`SacTrainer.learn` is the definition, and tests hold these to it. `NumpyStep` says what each is given. None
warns of an overflow, since the optimiser skips a step that is not finite.
"""

import math
from collections.abc import Callable

import numpy as np

from mqrl.acting.actor import HALF_LOG_2PI
from mqrl.algorithms.sac.actor import LOG_STD_RANGE
from mqrl.training.numpy_mlp import NumpyMlp, row_sum
from mqrl.wire.tensors import Tensors


@np.errstate(all="ignore")
def targets(given: Tensors) -> Tensors:
    """Returns as `target` the value to learn [N, 1], or the probabilities of its distribution [N, atoms]."""
    obs, reward, discount = given["obs"], given["reward"][:, None], given["discount"][:, None]
    action, logp, _ = _squashed(_mlp(given, "policy").forward(obs)[0][0], given["noise"])
    out = _mlp(given, "critic").forward(np.hstack([obs, action]))[0]
    if (support := given.get("support")) is None:
        return {"target": reward + discount * (out.min(0) - np.exp(given["log_temperature"]) * logp)}
    after = _softmax(out)
    after = after[(after @ support).argmin(0), np.arange(len(obs))]
    return {"target": _project(reward + discount * support, after, support)}


@np.errstate(all="ignore")
def critic_gradients(given: Tensors, await_targets: Callable[[], Tensors]) -> Tensors:
    """Returns the critics' gradients, their loss, the mean target `q`, and each sample's `error`."""
    critic = _mlp(given, "critic")
    out, layers = critic.forward(np.hstack([given["obs"], given["action"]]))
    share = given["weight"][:, None] / (out.shape[0] * out.shape[1])
    if (support := given.get("support")) is None:
        error = out - (target := await_targets()["target"])
        slope = error.clip(-given["huber_threshold"], given["huber_threshold"])
        loss, q, size = np.vdot(share * slope, error - 0.5 * slope), target, abs(error[..., 0])
    else:
        out -= out.max(-1, keepdims=True)
        odds = np.exp(out)
        out -= np.log(total := row_sum(odds))
        slope = odds / total - (target := await_targets()["target"])
        loss = -(out.reshape(len(out), -1) @ (share * target).ravel()).sum()
        q, size = target @ support, abs(slope @ support)
    numbers = {"value_loss": loss, "q": q.mean(), "error": size.mean(0)}
    return critic.weight_gradients(layers, share * slope) | numbers


@np.errstate(all="ignore")
def actor_gradients(given: Tensors) -> Tensors:
    """Returns the policy's gradients, its loss, its `entropy` and the `temperature`."""
    obs, temperature = given["obs"], np.exp(given["log_temperature"])
    policy, critic = _mlp(given, "policy"), _mlp(given, "critic")
    (out,), policy_layers = policy.forward(obs)
    action, logp, spread = _squashed(out, given["noise"])
    values, critic_layers = critic.forward(np.hstack([obs, action]))
    slope = np.float32(1)  # of each critic's value, along its outputs
    if (support := given.get("support")) is not None:
        odds = _softmax(values)
        values = odds @ support[:, None]
        slope = odds * (support - values)
    lowest = values == (q := values.min(0))
    of_outputs = lowest / (-len(obs) * lowest.sum(0, dtype=np.float32)) * slope
    of_action = critic.input_gradient(critic_layers, of_outputs, action.shape[1])
    if "pull" in given:  # as `held_near` does
        away = np.tanh(out[:, : action.shape[1]]) - given["cloned"]
        of_action = of_action + np.sqrt(np.mean(of_action * of_action)) * given["pull"][:, None] * away
    of_logp, log_std, entropy = temperature / len(obs), out[:, action.shape[1] :], -logp.mean()
    of_mean = of_action * (1 - action * action) + 2 * of_logp * action
    of_log_std = (of_mean * spread - of_logp) * (log_std == log_std.clip(*LOG_STD_RANGE))
    numbers = {
        "policy_loss": -q.mean() - temperature * entropy,
        "entropy": entropy,
        "temperature": temperature,
    }
    return policy.weight_gradients(policy_layers, np.hstack([of_mean, of_log_std])[None]) | numbers


def _mlp(given: Tensors, name: str) -> NumpyMlp:
    return NumpyMlp(given, name, layer_norm=bool(given["layer_norm"]))


def _squashed(out: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the action [N, floats], its log-density [N, 1], and what the noise added to the mean."""
    floats = noise.shape[1]
    log_std = out[:, floats:].clip(*LOG_STD_RANGE)
    spread = np.exp(log_std) * noise
    raw = out[:, :floats] + spread
    twice = 2 * abs(raw)  # log(1 - tanh(x)^2) = 2 * (log 2 - |x| - log(1 + exp(-2|x|)))
    terms = twice + 2 * np.log1p(np.exp(-twice)) - log_std - 0.5 * noise * noise
    return np.tanh(raw), row_sum(terms) - floats * (HALF_LOG_2PI + 2 * math.log(2)), spread


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds: np.ndarray = np.exp(logits - logits.max(-1, keepdims=True))
    odds /= row_sum(odds)
    return odds


def _project(values: np.ndarray, probabilities: np.ndarray, support: np.ndarray) -> np.ndarray:
    """Does what `training.returns.project` does."""
    (rows, atoms), last = values.shape, len(support) - 1
    place = ((values - support[0]) * (last / (support[-1] - support[0]))).clip(0, last)
    below = np.fmin(np.floor(place), last - 1)  # which also keeps a NaN out of the indices
    cells = (below.astype(np.intp) + atoms * np.arange(rows)[:, None]).ravel()
    upper_share = probabilities * (place - below)
    projected = np.bincount(cells, (probabilities - upper_share).ravel(), values.size)
    projected[1:] += np.bincount(cells, upper_share.ravel(), values.size)[:-1]
    return projected.astype(np.float32).reshape(rows, atoms)
