"""What `--algo auto` chooses among, and the model of time to finish by which it does.

Under `DEFAULT`, whose learner is cheap, a run takes as long as its collectors need for its steps. A replay
needs about `STEPS_SHARE` of those steps, but its learner may take longer over each than the collectors do.
So a replay finishes sooner where the collectors' time for a step exceeds that share of its learner's.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from mqrl.algorithms import DEFAULT, built_in
from mqrl.algorithms.interface import Facts, StepCost
from mqrl.errors import BadInput
from mqrl.wire.spaces import EnvSpec

STEPS_SHARE = 0.1
MARGIN = 2.0  # by which a replay must be ahead, since these figures are rough
CORES = 2  # that the learners' times are for, and that a simulator's computing must share
OVERLAP = 6  # the copies that it counts on to wait at once, since licences or memory may allow only a few
# Quicker steps are always cheap. A busy host can make a step of MuJoCo's seem to take half of this.
CHEAP_BELOW_S = 3e-3


@dataclass(frozen=True)
class Replay:
    """An algorithm with a replay that `auto` may choose."""

    name: str
    takes: Callable[[EnvSpec], bool]  # whether the actions are of its kind
    cpu_s: float  # its learner's time for each step collected, with an MLP
    gpu_s: float

    def learner_s(self, *, gpu: bool, images: bool) -> float:
        """Returns the time that its learner takes for each step collected."""
        return self.gpu_s * (3 if images else 1) if gpu else self.cpu_s * (30 if images else 1)

    def finishes_sooner(self, facts: Facts, *, images: bool) -> bool:
        if not is_costly(facts.step):
            return False
        assert facts.step
        collecting_s = max(facts.step.cpu_s / CORES, facts.step.wall_s / OVERLAP)
        replay_s = STEPS_SHARE * max(collecting_s, self.learner_s(gpu=facts.gpu, images=images))
        return MARGIN * replay_s < collecting_s


REPLAYS = (
    Replay("sac", lambda spec: not spec.logits, 8e-3, 1e-3),
    Replay("dqn", lambda spec: len(spec.discrete_sizes) == 1 and not spec.continuous_size, 1e-3, 0.3e-3),
)
CHOICES = (DEFAULT, *(replay.name for replay in REPLAYS))
FOR_ANY_ACTIONS = "td3"  # where goals call for a replay, and none of those takes the actions


def is_costly(step: StepCost | None) -> bool:
    """Whether a step takes long enough for a replay to be considered."""
    return step is not None and step.wall_s >= CHEAP_BELOW_S


def has_setting(name: str, key: str) -> bool:
    """Whether a built-in algorithm has the setting with this dotted key."""
    table, _, field = key.partition(".")
    return table != "algo" or field in built_in(name).Settings.model_fields


def owners(key: str) -> list[str]:
    """Returns the choices that have a setting."""
    return [name for name in CHOICES if has_setting(name, key)]


def deciding_key(keys: Collection[str]) -> str | None:
    """Returns the first of these settings that only some of the choices have."""
    return next((key for key in keys if 0 < len(owners(key)) < len(CHOICES)), None)


def choices_for(keys: Collection[str]) -> list[str]:
    """Returns the choices that have all these settings. One that none has is left for validation to name."""
    left, narrowed_by = list(CHOICES), ""
    for key in keys:
        having = [name for name in left if name in (owners(key) or CHOICES)]
        if not having:
            first, second = (" or ".join(owners(own)) for own in (narrowed_by, key))
            raise BadInput(
                f"{narrowed_by} is a setting of {first}, and {key} one of {second}, so --algo auto has "
                "nothing to choose. Remove one of them, or name the algorithm with --algo."
            )
        left, narrowed_by = having, narrowed_by if having == left else key
    return left
