"""Builds the environments that a config names."""

import contextlib
import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.envs.registration import load_env_creator

from mqrl.config.imports import load_object
from mqrl.config.objects import with_objects
from mqrl.config.settings import Config, require_python_environment
from mqrl.config.tables import Table
from mqrl.envs import atari
from mqrl.envs.arguments import Arguments, defaults_of, set_in_place
from mqrl.envs.batch import EnvBatch, InfoTotals
from mqrl.envs.describe import MaskFinder
from mqrl.envs.gymnasium import PythonBatch
from mqrl.envs.ids import look_up, missing_extra, needs_extra
from mqrl.envs.multiagent import MultiAgentBatch
from mqrl.envs.openspiel import OpenSpielEnv, is_game, load_game, names_a_game
from mqrl.envs.pettingzoo import is_pettingzoo, pettingzoo_env
from mqrl.envs.pool import Pool, suits_pool
from mqrl.envs.vector import VectorBatch
from mqrl.errors import BadInput, nearest

_WELL_KNOWN = ("gymnasium.envs.", "ale_py.", "minatar.")

Made = Any  # Gymnasium's Env or VectorEnv, either of PettingZoo's environments, or a game of OpenSpiel's


def make_batch(
    config: Config,
    count: int,
    slot: int = 0,
    *,
    render: bool = False,
    sample: bool = False,
    first: int = 0,
    pooled: bool = False,
    on_progress: Callable[[], None] = lambda: None,
) -> EnvBatch | MultiAgentBatch:
    """Makes `count` copies, or however many a factory's own vector environment has.

    A factory that takes `index` gets `slot * collector.envs + first + n` for copy n. With `sample`, it makes
    only enough to show the spaces and the number of copies. Of a curriculum, it makes the last stage.
    With `pooled`, EnvPool may stand in for Gymnasium.
    """
    require_python_environment(config)
    config, index = config.at_stage(), slot * config.collector.envs + first
    if sample and not _is_factory(config.env.target):
        count = 1
    kwargs = {**with_objects(config.env.kwargs), **({"render_mode": "rgb_array"} if render else {})}
    make = _maker(config, kwargs, count, native_allowed=not render, pooled=pooled)
    envs: list[Made] = []
    renew = functools.partial(_renewed, config, envs, index)
    try:
        for n in range(1 if sample else count):
            env = _wrapped(make(index + n), config)
            env = OpenSpielEnv(env) if is_game(env) else env
            if envs and _innermost(env) is _innermost(envs[0]):
                raise BadInput(
                    f"{config.env.target} returned the same environment twice. "
                    "Make a new one on each call, or set collector.envs=1."
                )
            if isinstance(env, gym.vector.VectorEnv):
                envs.append(env)
                break
            envs.append(env)
            if config.collector.vector == "native" and not render:
                raise BadInput(
                    f"{config.env.target} gives no native vector environment with these env.kwargs. "
                    "Set collector.vector=auto."
                )
            on_progress()
    except BaseException:
        for made in envs:
            made.close()
        raise
    if isinstance(envs[0], gym.Env | gym.vector.VectorEnv):
        rest = config.env, on_progress
        batch = PythonBatch(envs, *rest) if isinstance(envs[0], gym.Env) else VectorBatch(envs[0], *rest)
        batch.arguments = Arguments(config.env.kwargs, len(envs), renew)
        return batch
    info, finder = InfoTotals(config.env), MaskFinder(config.env.mask)

    def adapted(env: Made) -> Made:
        return pettingzoo_env(env, info, finder, at_once=config.joint_steps) if is_pettingzoo(env) else env

    arguments = Arguments(config.env.kwargs, len(envs), lambda *change: adapted(renew(*change)))
    return MultiAgentBatch([*map(adapted, envs)], info, arguments, on_progress)


def _renewed(config: Config, envs: list[Made], index: int, n: int, old: Table, new: Table) -> Made:
    """Returns `envs[n]` with new arguments: the same one if it has a method for that, or else a new one."""
    env, kwargs, target = envs[n], with_objects(new), config.env.target
    if _is_factory(target):
        defaults = defaults_of(_load_factory(target, config))
    else:
        registration = look_up(target, config.import_dirs)
        defaults = defaults_of(_creator(registration.entry_point)) | registration.kwargs
    if set_in_place(env, with_objects(old), kwargs, defaults):
        return env
    env.close()  # first, since the new one may need its port or its licence
    count = env.num_envs if isinstance(env, gym.vector.VectorEnv) else 0
    make = _maker(config, kwargs, count or 1, native_allowed=bool(count))
    envs[n] = env = _wrapped(make(index + n), config)
    if count and isinstance(env, gym.Env):  # an id's own vector environment lacks one of the arguments
        made = [env, *(make(index + other) for other in range(1, count))]
        envs[n] = env = gym.vector.SyncVectorEnv([lambda own=own: own for own in made])
    if getattr(env, "num_envs", 0) != count and (count or isinstance(env, gym.vector.VectorEnv)):
        raise BadInput(f"With the kwargs {new!r:.200}, {target} makes another number of copies than before.")
    return env


def is_well_known(config: Config) -> bool:
    """Whether the environment and its wrappers come from libraries known to behave. Imports the target."""
    target = config.env.target
    if _is_factory(target):
        _load_factory(target, config)
        return False
    known = names_a_game(target) or str(look_up(target, config.import_dirs).entry_point).startswith(
        _WELL_KNOWN
    )
    return known and not any(":" in wrapper.name for wrapper in config.env.wrappers)


def takes_index(config: Config) -> bool:
    """Whether the environment asks for an `index`, of which a worker has only `collector.envs`."""
    target = config.env.target
    if _is_factory(target):
        maker = _load_factory(target, config)
    else:
        maker = _creator(look_up(target, config.import_dirs).entry_point)
    with contextlib.suppress(TypeError, ValueError):  # written in C
        return "index" in inspect.signature(maker).parameters
    return False


def copies_in_a_collector(config: Config, sample: EnvBatch | MultiAgentBatch) -> int:
    """Returns `collector.envs`, or the size of a factory's vector environment, which overrides that."""
    return sample.count if has_own_size(config, sample) else config.collector.envs


def has_own_size(config: Config, sample: EnvBatch | MultiAgentBatch) -> bool:
    return isinstance(sample, VectorBatch) and _is_factory(config.env.target)


def _maker(
    config: Config, kwargs: dict[str, Any], count: int, *, native_allowed: bool, pooled: bool = False
) -> Callable[[int], Made]:
    """Returns a function that makes the copy with a given index, or a vector environment of all `count`."""
    target = config.env.target
    if pooled and suits_pool(config, count):
        return lambda index: Pool(target, count)
    if names_a_game(target):
        game = load_game(target, config.env.kwargs)
        return lambda index: game
    if _is_factory(target):
        factory = _load_factory(target, config)
        return lambda index: _from_factory(target, factory, kwargs, {"index": index, "num_envs": count})

    registration = look_up(target, config.import_dirs)
    pixels = atari.is_pixel_game(registration, kwargs)
    exists = atari.fits_native(kwargs) if pixels else _has_native(registration)
    possible = exists and not config.env.wrappers
    if config.collector.vector == "native" and not possible:
        why = "takes no env.wrappers" if exists else "does not exist for these settings"
        raise BadInput(f"A native vector environment for {target} {why}. Set collector.vector=auto.")
    native = possible and native_allowed and config.collector.vector in ("auto", "native")

    def make(index: int) -> Made:
        try:
            if atari.is_game(registration):
                atari.quieten()
            if pixels:
                _id_arguments(registration, kwargs, {})
                return (
                    atari.native_games(registration, kwargs, count)
                    if native
                    else atari.python_game(registration, kwargs)
                )
            return _from_id(registration, kwargs, {"index": index}, count if native else None)
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise missing_extra(registration) or error from None

    return make


def _load_factory(target: str, config: Config) -> Any:
    package = target.partition(":")[0].partition(".")[0]
    if package in ("pettingzoo", "mpe2") and not importlib.util.find_spec(package):
        raise needs_extra(target, "multiagent")
    return load_object(target, config.import_dirs)


def _innermost(env: Made) -> Made:
    return getattr(env, "unwrapped", env)


def _is_factory(target: str) -> bool:
    """Whether the target is `module:function` or `file.py:function`, and not an id."""
    source, _, name = target.rpartition(":")
    return bool(source) and all(part.isidentifier() for part in name.split("."))


def _has_native(registration: Registration) -> bool:
    return bool(registration.vector_entry_point) and not atari.is_game(registration)


def _from_id(
    registration: Registration, kwargs: dict[str, Any], offered: dict[str, int], count: int | None
) -> Made:
    """Makes a registered environment: a native vector of `count` if that is given and fits, else one copy."""
    if count and _accepts(_creator(registration.vector_entry_point), kwargs):
        return gym.make_vec(registration, count, vectorization_mode="vector_entry_point", **kwargs)
    extra = _id_arguments(registration, kwargs, offered)
    return gym.make(registration, disable_env_checker=True, **extra, **kwargs)


def _id_arguments(
    registration: Registration, kwargs: dict[str, Any], offered: dict[str, int]
) -> dict[str, Any]:
    own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
    creator = _creator(registration.entry_point)
    return _arguments(registration.id, creator, {**registration.kwargs, **own}, offered)


def _from_factory(target: str, factory: Any, kwargs: dict[str, Any], offered: dict[str, int]) -> Made:
    if not callable(factory):
        raise BadInput(f"{target} is a {type(factory).__name__}. Name a function or class that makes one.")
    if "render_mode" in kwargs and not _accepts(factory, {"render_mode": None}):
        kwargs = {key: value for key, value in kwargs.items() if key != "render_mode"}
    env = factory(**kwargs, **_arguments(target, factory, kwargs, offered))
    if not (isinstance(env, gym.Env | gym.vector.VectorEnv) or is_pettingzoo(env) or is_game(env)):
        raise BadInput(
            f"{target} returned {type(env).__name__}, not a gymnasium.Env or VectorEnv, a PettingZoo "
            "environment or an OpenSpiel game."
        )
    return env


def _wrapped(env: Made, config: Config) -> Made:
    """Applies `env.wrappers`, each one of Gymnasium's or a `module:name` of the user's."""
    module = gym.wrappers.vector if isinstance(env, gym.vector.VectorEnv) else gym.wrappers
    for wrapper in config.env.wrappers:
        name = wrapper.name.removeprefix(f"{module.__name__}.")
        if ":" not in name and (is_pettingzoo(env) or is_game(env)):
            raise BadInput(
                f"{name!r} would be a Gymnasium wrapper, for one agent. Give yours as module:name."
            )
        if ":" not in name and name not in module.__all__:
            raise BadInput(
                f"There is no wrapper {name!r} in {module.__name__}. {nearest(name, module.__all__)}"
            )
        wrap = load_object(name, config.import_dirs) if ":" in name else getattr(module, name)
        _arguments(name, wrap, kwargs := with_objects(wrapper.kwargs), {}, env)
        env = wrap(env, **(kwargs if ":" in name else _without_lists(wrap, kwargs)))
    return env


def _without_lists(wrap: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Converts TOML's lists for Gymnasium's wrappers, which want tuples for shapes and arrays for bounds."""
    parameters = inspect.signature(wrap).parameters
    arrays = {key for key, parameter in parameters.items() if "ndarray" in str(parameter.annotation)}
    lists = {key: value for key, value in kwargs.items() if isinstance(value, list)}
    return kwargs | {key: np.array(v, np.float32) if key in arrays else tuple(v) for key, v in lists.items()}


def _creator(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def _accepts(function: Any, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind_partial(**kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _arguments(
    name: str, function: Any, kwargs: dict[str, Any], offered: dict[str, int], *args: Any
) -> dict[str, int]:
    """Returns those of `offered` that the function asks for by name. Refuses `kwargs` that do not fit it."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return {}  # written in C
    extra = {
        key: value for key, value in offered.items() if key in signature.parameters and key not in kwargs
    }
    for key in kwargs:
        if getattr(function, "__name__", "") == "<lambda>" and not _accepts(function, {key: None}):
            raise BadInput(
                f"The lambda in {name} takes no argument {key!r}. Have it pass its arguments on, as in "
                "lambda **kwargs: MyEnv(**kwargs). mqrl.evaluate takes another as env.target in its settings."
            )
        if not _accepts(function, {key: None}):
            raise BadInput(f"{name} takes no argument {key!r}. {nearest(key, signature.parameters)}")
    try:
        signature.bind(*args, **kwargs, **extra)
    except TypeError as error:
        raise BadInput(f"{name} cannot be called: {error}. Give it in the config's kwargs.") from None
    return extra
