"""Whether a segment's actions fit the version that is stamped on it."""

import contextlib
import math

import numpy as np

from mqrl.acting.actor import HALF_LOG_2PI
from mqrl.acting.off_policy_actor import LOG_STD_RANGE
from mqrl.algorithms.dqn.actor import QActor
from mqrl.broker.entries import Entry
from mqrl.config.algo import CriticSettings, DdpgSettings, DqnSettings
from mqrl.errors import Corrupt
from mqrl.run.actors import make_forward
from mqrl.run.record import Record
from mqrl.run.reports.audit import Finding
from mqrl.run.stored.versions import kept_versions
from mqrl.store import Missing
from mqrl.store.layout import RunStore
from mqrl.wire.segment import Segment
from mqrl.wire.tensors import Tensors, load_tensors

TOLERANCE = 2e-3  # a collector's forward pass may round otherwise
DEVIATIONS = 7.0  # that no honest noise reaches


class ActionAudit:
    """A recorded log-probability is worked out again. Where none is recorded, the noise is bounded."""

    def __init__(self, objects: RunStore, record: Record, cached: dict[int, bytes]) -> None:
        self._cached = cached  # acting parts that only Redis may have
        self.finding = Finding(note="no segment at hand has a version that is still kept")
        self._objects, self._record, self._algo = objects, record, record.config.algo
        self._stored = kept_versions(objects)
        self._number: int | None = None
        self._acting: Tensors | None = None

    def add(self, entry: Entry, segment: Segment) -> None:
        arrays, finding = segment.arrays, self.finding
        if reason := self._why_not(arrays):
            finding.note = f"does not apply: {reason}"
        elif acting := self._load(segment.version):
            finding.checked += 1
            finding.note = f"{finding.checked:,} segments, whose versions are still kept"
            if misfit := self._misfit(arrays, acting):
                finding.problems.append(
                    f"{entry.id}, from {entry.sender}, does not fit version {segment.version}: {misfit}."
                )

    def _why_not(self, arrays: Tensors) -> str | None:
        if not {"obs.0", "choice", "real", "logp", "valid"} <= arrays.keys():
            return "this run's segments are not the steps of a single agent"
        if isinstance(self._algo, DqnSettings) and self._algo.noisy:
            return "the noise on this run's weights is not recorded"
        return None

    def _load(self, number: int) -> Tensors | None:
        if number != self._number:
            if self._number is None:
                self._forward = make_forward(self._record, self._record.net_spec, self._objects)
            self._number, self._acting = number, None
            with contextlib.suppress(KeyError, Missing, Corrupt):
                data = self._cached.get(number) or self._objects.read(self._stored[number], "acting")
                self._acting = load_tensors(data)
                self._forward.load(self._acting)
        return self._acting

    def _misfit(self, arrays: Tensors, acting: Tensors) -> str | None:
        steps = int(arrays["valid"].sum())
        if isinstance(self._algo, DqnSettings):
            count = int(self._not_greedy(arrays, acting)[arrays["valid"]].sum())
            expected = steps * float(acting["orders.epsilon"])  # the top of the ladder
            limit, what = expected + DEVIATIONS * math.sqrt(expected) + 3 * (expected > 0), "are not greedy"
        elif isinstance(self._algo, CriticSettings):
            count = int(self._beyond_noise(arrays, acting)[arrays["valid"]].sum())
            limit, what = 0, "are further from its own than its noise goes"
        else:
            same = np.isclose(self._logp(arrays, acting), arrays["logp"], TOLERANCE, TOLERANCE)
            count, limit, what = int((~same & arrays["valid"]).sum()), 0, "have another probability under it"
        return f"{count:,} of {steps:,} actions {what}" if count > limit else None

    def _outputs(self, arrays: Tensors) -> np.ndarray:
        """[T, B, outputs], with memory carried and cleared as a collector does."""
        carries = arrays["valid"] & ~arrays["terminated"] & ~arrays["truncated"]
        state, rows = arrays.get("state", np.zeros((carries.shape[1], 0), np.float32)), []
        for t, carry in enumerate(carries):
            out, state = self._forward(_observation(arrays, t), state)
            rows.append(out.copy())
            state = state * carry[:, None]
        return np.stack(rows)

    def _logp(self, arrays: Tensors, acting: Tensors) -> np.ndarray:
        spec = self._record.spec
        logits, mean = np.split(self._outputs(arrays).astype(np.float64), [spec.logits], axis=-1)
        logits = np.where(arrays.get("mask", True), logits, -np.inf)
        noise = (arrays["real"] - mean) / np.exp(acting["log_std"])
        logp: np.ndarray = (-0.5 * noise**2 - acting["log_std"] - HALF_LOG_2PI).sum(axis=-1)
        for n, options in enumerate(np.split(logits, np.cumsum(spec.discrete_sizes), axis=-1)[:-1]):
            chosen = np.take_along_axis(options, arrays["choice"][..., n, None].astype(np.int64), axis=-1)
            logp += chosen[..., 0] - np.logaddexp.reduce(options, axis=-1)
        return logp

    def _not_greedy(self, arrays: Tensors, acting: Tensors) -> np.ndarray:
        actor, rows = QActor(self._record.net_spec, self._forward, np.random.default_rng()), []
        actor.load(acting)
        for t, (discrete, continuous) in enumerate(zip(arrays["choice"], arrays["real"], strict=True)):
            obs, mask = _observation(arrays, t), arrays["mask"][t] if "mask" in arrays else None
            rows.append(
                ~np.isclose(
                    actor.value(obs, mask, (discrete, continuous)), actor.value(obs, mask), 1e-4, 1e-4
                )
            )
        return np.stack(rows)

    def _beyond_noise(self, arrays: Tensors, acting: Tensors) -> np.ndarray:
        spec = self._record.spec
        _, mean, log_std = np.split(
            self._outputs(arrays), [spec.logits, spec.logits + spec.continuous_size], axis=-1
        )
        if acting["orders.warming_up"]:
            low, high = -1.0, 1.0
        elif isinstance(self._algo, DdpgSettings):
            reach = DEVIATIONS * float(acting["orders.noise_scale"])
            low, high = np.tanh(mean) - reach, np.tanh(mean) + reach
        else:
            spread = DEVIATIONS * np.exp(log_std.clip(*LOG_STD_RANGE))
            low, high = np.tanh(mean - spread), np.tanh(mean + spread)
        beyond: np.ndarray = (arrays["real"] < low - TOLERANCE) | (arrays["real"] > high + TOLERANCE)
        return np.asarray(beyond.any(axis=-1))


def _observation(arrays: Tensors, t: int) -> list[np.ndarray]:
    return [arrays[f"obs.{n}"][t] for n in range(sum(name.startswith("obs.") for name in arrays))]
