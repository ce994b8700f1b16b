"""Calls the user's controller with the environment's own observations, and checks its actions."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from mqrl.acting.actions import from_env, leaf_actions
from mqrl.config.imports import load_object
from mqrl.config.objects import is_object, label_of
from mqrl.config.paths import without_folder
from mqrl.envs.multiagent import AgentObs
from mqrl.errors import BadInput, MqrlError, user_traceback
from mqrl.run.demos import values
from mqrl.run.record import Record


class Action(NamedTuple):
    """One action of the controller's."""

    leaves: list[np.ndarray]  # [1, ...] each, for the environment
    discrete: np.ndarray  # these two as a segment has them
    continuous: np.ndarray


class Controller:
    """A function; or a class, of which each episode gets an instance; or an object, or a method of one."""

    def __init__(self, record: Record) -> None:
        path = str(record.config.start.controller)
        self._name = label_of(path) if is_object(path) else without_folder(path)
        self._found = load_object(path, record.config.import_dirs)
        self._spec, self._actions = record.spec, leaf_actions(record.spec, record.net_spec.bounds)
        require_callable(self._found)
        owner = getattr(self._found, "__self__", self._found)  # of a bound method
        self._reset = None if isinstance(owner, type) else getattr(owner, "reset", None)
        # An object may remember the episode that it is in, and so can play only one at a time.
        is_instance = not isinstance(owner, type | FunctionType | functools.partial)
        self.keeps_state = is_instance or self._reset is not None

    def start_episode(self) -> Callable[[AgentObs, int], Action]:
        """Returns a function from an observation, and the number of its step, to the action."""
        with self._explaining("as an episode began"):
            function = self._found() if isinstance(self._found, type) else self._found
            if self._reset:
                self._reset()
        if not callable(function):
            raise BadInput(f"The controller {self._name} is a class, so it needs `__call__(self, obs)`.")
        wants_mask = self._spec.mask_in and _has_parameter(function, "mask")

        def act(seen: AgentObs, step: int) -> Action:
            leaves, mask = seen
            obs, more = self._observation(leaves, mask), {"mask": np.array(mask)} if wants_mask else {}
            with self._explaining(f"in step {step:,} of an episode"):
                given = function(obs, **more)
            try:
                return self._checked(given, mask)
            except values.Mismatch as error:
                hint = " Return the action alone." if isinstance(given, tuple) and len(given) == 2 else ""
                raise BadInput(
                    f"In step {step:,} of an episode, the controller {self._name} returned {given!r:.200}: "
                    f"{error}. The action space is {self._spec.action!s:.300}.{hint}"
                ) from None

        return act

    def _observation(self, leaves: list[np.ndarray], mask: np.ndarray | None) -> Any:
        """Returns new arrays, nested and typed as the observation space declares them."""
        space = self._spec.observation
        typed = [np.array([own], leaf.dtype) for own, leaf in zip(leaves, space.leaves, strict=True)]
        obs = space.each(typed)[0]
        if self._spec.mask_in == "observation":
            obs[self._spec.mask_name] = np.array(mask, np.int8)
        return obs

    def _checked(self, given: Any, mask: np.ndarray | None) -> Action:
        leaves = []
        for leaf in (action.leaf for action in self._actions):
            try:
                part = leaf.pick(given)
                part = np.array(part.detach().cpu().numpy() if hasattr(part, "detach") else part)[None]
            except (LookupError, TypeError, ValueError):
                raise values.Mismatch(0, "it is not laid out as an action is") from None
            leaves.append(values.actions(leaf, part, saturating=True))
        discrete, continuous = from_env(self._actions, leaves)
        if mask is not None:
            values.require_legal(self._spec, discrete, mask[None])
        typed = [own.astype(action.leaf.dtype) for own, action in zip(leaves, self._actions, strict=True)]
        return Action(typed, discrete[0], continuous[0])

    @contextlib.contextmanager
    def _explaining(self, when: str) -> Iterator[None]:
        """Ends the run with the controller's own traceback. Starting it again would only repeat that."""
        try:
            yield
        except MqrlError:
            raise
        except Exception as error:
            raise MqrlError(f"The controller {self._name} failed {when}.\n{user_traceback(error)}") from error


def require_callable(found: Any) -> None:
    """Raises BadInput, with what to give in its place, if the object in `start.demos` cannot be called."""
    if callable(found):
        return
    fix = "a function from an observation to an action"
    if hasattr(found, "predict"):
        fix += ", such as lambda obs: model.predict(obs, deterministic=True)[0]"
    else:
        fix += '; or for logged steps, the path of an .npz file, or "minari:ID"'
    raise BadInput(
        f"start.demos is an instance of {type(found).__name__}, which cannot be called. Give {fix}."
    )


def _has_parameter(function: Callable[..., Any], name: str) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # written in C
        return name in inspect.signature(function).parameters
    return False
