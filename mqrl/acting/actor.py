"""Actors, which turn a network's output into actions: the on-policy one that samples, and a random one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.actions import leaf_actions, to_env
from mqrl.acting.forward import Forward, NumpyForward
from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.algo import LearningSettings
from mqrl.config.sections import NetworkSettings
from mqrl.wire.schema import all_finite
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import Tensors

Leaves = Sequence[np.ndarray]  # an observation's arrays, each [B, ...]
Mask = np.ndarray | None  # [B, options], true for the legal ones

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Decision(NamedTuple):
    """What an actor chose for a batch of observations, and its memory afterwards."""

    action: list[np.ndarray]  # for the environments
    discrete: np.ndarray  # [B, discrete parts of the action]
    continuous: np.ndarray  # [B, floats of the action]
    logp: np.ndarray  # [B]
    state: np.ndarray  # [B, H]


class Misfits(NamedTuple):
    """The steps of a segment whose actions its version would hardly have taken."""

    steps: np.ndarray  # [T, B]
    allowed: float  # so many may come about by chance
    what: str  # completes "N actions ..."


class Actor:
    """Draws each discrete part of an action from a softmax, and each float from a Gaussian."""

    TOLERANCE = 2e-3  # of an audit, since a collector's forward pass may round otherwise

    rows: tuple[list[int], int] | None = None  # where a batch has only some copies: which, and of how many

    def __init__(self, net_spec: NetworkSpec, forward: Forward, rng: np.random.Generator) -> None:
        self.net_spec = net_spec
        self.rng = rng
        self.settings: Any = net_spec.algo
        self.forward = forward
        self._spec = net_spec.env
        self._actions = leaf_actions(net_spec.env, net_spec.bounds)
        self._logit_columns = slice(logits := self._spec.logits)
        self._continuous_columns = slice(logits, logits + self._spec.continuous_size)

    def load(self, acting: Tensors) -> None:
        """Takes the acting part of a version."""
        self.forward.load(acting)
        self._log_std = log_std = acting.get("log_std", np.zeros(self._spec.continuous_size, np.float32))
        self._std, self._log_peak = np.exp(log_std), -float((log_std + HALF_LOG_2PI).sum())

    def begin(self, rank: int, fleet: int) -> None:
        """Called before each segment. This collector is number `rank` of the `fleet` that are alive."""

    def annotate(self, arrays: Tensors) -> None:
        """Called after each segment, to add the arrays that only the actor can work out."""

    def blank_state(self, count: int) -> np.ndarray:
        """Returns the memory [count, H] with which episodes start."""
        return np.zeros((count, self.net_spec.state_size), np.float32)

    def act(self, obs: Leaves, mask: Mask, state: np.ndarray, *, deterministic: bool = False) -> Decision:
        """Chooses actions for raw leaves [B, ...]. `mask` is true for the legal options."""
        out, state = self.forward(obs, state)
        if not all_finite(out):
            # The learner refuses the NaN observation behind this. It must not spread to what follows.
            out, state = (np.nan_to_num(x, posinf=0, neginf=0) for x in (out, state))
        continuous = out[:, self._continuous_columns]
        discrete, logp = self._sample(out[:, self._logit_columns], mask, deterministic)
        if self._spec.continuous_size and not deterministic:
            noise = self.rng.standard_normal(continuous.shape, np.float32)
            continuous = continuous + self._std * noise
            logp += self._log_peak - 0.5 * (noise * noise).sum(axis=1)
        return Decision(to_env(self._actions, discrete, continuous), discrete, continuous, logp, state)

    def misfits(self, arrays: Tensors, out: np.ndarray, deviations: float) -> Misfits | str:
        """Audits a segment, given the head's output [T, B, outputs] for it. Returns a reason if it cannot."""
        spec, log_std = self._spec, self._log_std
        logits, mean = np.split(out.astype(np.float64), [spec.logits], axis=-1)
        logits = np.where(arrays.get("mask", True), logits, -np.inf)
        logp = (-0.5 * ((arrays["real"] - mean) / self._std) ** 2 - log_std - HALF_LOG_2PI).sum(axis=-1)
        for n, options in enumerate(np.split(logits, np.cumsum(spec.discrete_sizes), axis=-1)[:-1]):
            chosen = np.take_along_axis(options, arrays["choice"][..., n, None].astype(np.int64), axis=-1)
            logp += chosen[..., 0] - np.logaddexp.reduce(options, axis=-1)
        same = np.isclose(logp, arrays["logp"], self.TOLERANCE, self.TOLERANCE)
        return Misfits(~same, 0, "have another probability under it")

    def _any_legal(self, count: int, mask: Mask) -> np.ndarray:
        """Returns a uniformly drawn legal option [count, parts] for each discrete part."""
        return self._sample(np.zeros((count, self._spec.logits), np.float32), mask, False)[0]

    def _decision(
        self, discrete: np.ndarray | None, continuous: np.ndarray | None, state: np.ndarray
    ) -> Decision:
        """Returns a decision with no probability. A part of the action that the space lacks may be None."""
        count, parts, width = len(state), len(self._spec.discrete_sizes), self._spec.continuous_size
        discrete = np.asarray(() if discrete is None else discrete, np.int64).reshape(count, parts)
        floats = np.asarray(() if continuous is None else continuous, np.float32).reshape(count, width)
        logp = np.zeros(count, np.float32)
        return Decision(to_env(self._actions, discrete, floats), discrete, floats, logp, state)

    def _sample(self, logits: np.ndarray, mask: Mask, deterministic: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns an option [B, parts] for each discrete part, and their joint log-probability [B]."""
        count = len(logits)
        if not self._spec.logits:
            return np.zeros((count, 0), np.int64), np.zeros(count, np.float32)
        if mask is not None:
            logits = np.where(mask, logits, -np.inf)
        if (parts := len(self._spec.discrete_sizes)) > 1:
            padded = np.concatenate([logits, np.full((count, 1), -np.inf, np.float32)], axis=1)
            logits = padded[:, self._spec.discrete_columns].reshape(count * parts, -1)
        # Options go first: NumPy reduces across a few long rows much faster than along many short ones.
        scores = logits.T.astype(np.float64, order="C")
        scores -= np.maximum.reduce(scores)
        cumulative = np.add.accumulate(np.exp(scores))
        total = cumulative[-1]
        if deterministic:
            picked = scores.argmax(axis=0)
        else:
            # An illegal option adds nothing to the sum, so no draw can land on it.
            picked = (cumulative > self.rng.random(len(total)) * total).argmax(axis=0)
        logp = scores[picked, np.arange(len(total))] - np.log(total)
        return picked.reshape(count, -1), logp if len(logp) == count else logp.reshape(count, -1).sum(axis=1)


class RandomActor(Actor):
    """An actor with no network, which picks any legal action."""

    def __init__(self, spec: EnvSpec, rng: np.random.Generator) -> None:
        net_spec = NetworkSpec(spec, NetworkSettings(), LearningSettings())
        super().__init__(net_spec, NumpyForward(net_spec), rng)

    def load(self, acting: Tensors) -> None:
        pass

    def act(self, obs: Leaves, mask: Mask, state: np.ndarray, *, deterministic: bool = False) -> Decision:
        discrete = self._any_legal(len(state), mask)
        continuous = self.rng.uniform(-1, 1, (len(state), self._spec.continuous_size))
        return self._decision(discrete, continuous, state)
