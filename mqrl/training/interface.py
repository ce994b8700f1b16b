"""What the learner asks of a trainer, and the one way in which every trainer is saved and restored."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from mqrl.acting.input_statistics import FIRST_RELEASE
from mqrl.config.settings import Config
from mqrl.nets.network import load_tensor
from mqrl.training.gpu.transfer import Parts, Weights
from mqrl.wire.tensors import Tensors

State = Mapping[str, Tensor | np.ndarray]

IMITATION_ROUNDS = 10  # in which a trainer learns from demonstrations; it can be saved after each

# What stands in for the statistics that a checkpoint of the first release lacks. With no peaks it cannot
# tell which rewards have recurred, so its run believes them all.
_IF_ABSENT = {
    **FIRST_RELEASE,
    **dict.fromkeys(("returns.peaks", "returns.gaps"), 1e38),
    **dict.fromkeys(
        ("returns.moments", "returns.extremes", "normalizer.strays", "scale.unit", "scale.span"), 0
    ),
}


class StoredReplay(Protocol):
    """A replay as the learner stores it: by what has changed, since it is too large to save whole."""

    @property
    def head(self) -> int:
        """The number of rows ever written."""

    @property
    def tail(self) -> int:
        """The position before which no row is needed any more."""

    @property
    def steps(self) -> int:
        """The number of steps that it holds."""

    def take_increment(self) -> Tensors | None:
        """Returns what has changed since the last call, if anything has."""

    def apply_increment(self, increment: Tensors) -> None:
        """Puts one back, after the trainer's `restore`. They come oldest first."""


class Trainable(ABC):
    """An algorithm's learning half. It turns segments into updates, and knows nothing of transport."""

    replay: StoredReplay | None = None
    _weights: Weights

    @abstractmethod
    def update(self, segments: Sequence[Tensors], updates: int, steps: int) -> Mapping[str, Any]:
        """Learns from one batch, after so many updates and env steps. Returns the numbers to chart."""

    def remember(self, segments: Sequence[Tensors]) -> None:
        """Adds segments to the replay without training. It is called only where there is a replay."""
        raise NotImplementedError

    def apply_settings(self, config: Config, of_policy: Mapping[str, Config]) -> None:
        """Goes on with other values of its live settings. `of_policy` has each policy's config, by name."""
        raise NotImplementedError

    def expect_demonstrations(self, rows: int) -> None:
        """Makes room for demonstrations with so many observations, in place of any that it has."""
        raise NotImplementedError

    def add_demonstrations(self, segments: Sequence[Tensors], are_new: bool) -> None:
        """Takes some of those. Only if they `are_new` do they count in the statistics, which are saved."""
        raise NotImplementedError

    def imitate(self, round_: int) -> Mapping[str, Any]:
        """Makes one of `IMITATION_ROUNDS` of learning from them. Returns the numbers to chart."""
        raise NotImplementedError

    def accepts_segment(self, segment: Tensors) -> bool:
        """Returns False for a segment to drop, whatever its lag."""
        return True

    def forget_returns(self) -> None:  # noqa: B027
        """Drops any returns that it keeps for status, since the task has changed."""

    def status_fields(self) -> dict[str, Any]:
        """Returns its part of the run's status: `replay`, and with several agents `policies` and `league`."""
        return {"replay": None}

    def weights(self) -> Parts:
        """Returns a version's parts, `acting` and `rest`. They may be views, good until the next update."""
        return self._weights.now(self._version_parts)

    def weights_later(self) -> Callable[[], Parts] | None:
        """On a GPU, starts to copy the weights beside the next update. The function waits for the copy."""
        return self._weights.later(self._version_parts) if self._weights.overlaps else None

    @abstractmethod
    def load_weights(self, arrays: Tensors) -> None:
        """Takes both parts of a version, as one table."""

    def saved_state(self) -> State:
        """Returns all that a checkpoint holds, by stored name. They are the live values, not copies."""
        return {}

    def save(self) -> Tensors:
        """Returns a copy of its state on the CPU. A replay's contents go into increments instead."""
        state = self.saved_state()
        return {
            n: np.array(x.detach().cpu().numpy() if isinstance(x, Tensor) else x) for n, x in state.items()
        }

    @torch.no_grad()
    def restore(self, arrays: Tensors) -> None:
        for name, live in self.saved_state().items():
            if isinstance(live, Tensor):
                load_tensor(live, name, arrays)
            else:
                live[...] = arrays[name] if name in arrays else _IF_ABSENT[name.rpartition("/")[2]]

    def _version_parts(self, arrays: Tensors) -> Parts:
        """Sorts the arrays of `_weights` into what actors need and the rest, and adds the statistics."""
        return {"acting": arrays, "rest": {}}


def prefixed(prefix: str, state: State) -> dict[str, Any]:
    return {prefix + name: value for name, value in state.items()}
