"""Looks Gymnasium ids up, and names the extra to install when one needs it."""

import importlib
import inspect
from collections.abc import Sequence

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import find_highest_version, get_env_id, load_env_creator, parse_env_id

from mqrl.config.imports import load_module
from mqrl.config.objects import held_object, is_object
from mqrl.config.packages import is_installed
from mqrl.errors import BadInput, nearest

_EXTRA_OF_MODULE = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco", "ale_py": "atari"}


def look_up(target: str, import_dirs: Sequence[str]) -> Registration:
    """Returns an id's registration. `module:Id-v0` imports the module first, which can register the id."""
    if is_object(target):
        registration: Registration = held_object(target)
        return registration
    source, _, env_id = target.rpartition(":")
    if source:
        load_module(source, import_dirs)
    if env_id not in gym.registry:
        _register_extras(env_id)
    if (env_id := full_id(env_id)) not in gym.registry:
        hint = (
            nearest(env_id, gym.registry)
            or "Give a Gymnasium id, module:factory, file.py:factory or a .toml file."
        )
        raise BadInput(f"There is no environment {target!r}. {hint}")
    return gym.registry[env_id]


def full_id(env_id: str) -> str:
    """Returns the id with its highest registered version, if it names none."""
    try:
        namespace, name, version = parse_env_id(env_id)
    except gym.error.Error:
        return env_id  # not even shaped like an id
    return get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version)


def own_registrations() -> dict[str, Registration]:
    """Returns, by id, what this process has registered and `look_up` would not find in a new one."""
    listing = inspect.getsource(gym.envs)  # the only list of Gymnasium's ids that no import adds to

    def is_everywhere(registration: Registration) -> bool:
        entry_point = registration.entry_point
        module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
        is_gymnasiums = str(module).startswith("gymnasium.envs") and f'"{registration.id}"' in listing
        return is_gymnasiums or str(module).startswith(("ale_py.", "minatar."))

    return {env_id: own for env_id, own in gym.registry.items() if not is_everywhere(own)}


def register_again(registration: Registration) -> None:
    """Registers an id of the supervisor's in its child."""
    if isinstance(registration.entry_point, str):
        load_env_creator(registration.entry_point)  # its package may register it, and would warn of a rival
    gym.registry[registration.id] = registration


def missing_extra(registration: Registration) -> BadInput | None:
    """Returns the error that names the extra which this environment needs, if mqrl has one for it."""
    for module, extra in _EXTRA_OF_MODULE.items():
        if str(registration.entry_point).startswith(module):
            return needs_extra(registration.id, extra)
    return None


def needs_extra(what: str, extra: str) -> BadInput:
    """Returns an error with the command that installs the extra."""
    project = "." if is_installed("onnxscript") else "./light"  # a light host may have a torch of its own
    command = f'pip install "{project}[{extra}]"'
    return BadInput(f"{what} needs the {extra} extra. In the mqrl checkout, run: {command}")


def _register_extras(env_id: str) -> None:
    """Imports the package that may register this id: MinAtar, or else ale-py."""
    if env_id.lower().startswith("minatar"):
        try:
            minatar = importlib.import_module("minatar.gym")
        except ImportError:
            raise needs_extra(env_id, "minatar") from None
        if "MinAtar/Breakout-v1" not in gym.registry:
            minatar.register_envs()
        return
    try:
        importlib.import_module("ale_py")  # registers the Atari games
    except ImportError:
        if env_id.upper().startswith("ALE/") or "NoFrameskip" in env_id:
            raise needs_extra(env_id, "atari") from None
