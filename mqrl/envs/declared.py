"""The description of spaces that a config declares: the same that a Python environment with them gives."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from mqrl.config import spaces as written
from mqrl.config.settings import Config
from mqrl.envs.describe import IN_INFO, MAX_DIMENSIONS, describe
from mqrl.errors import BadInput
from mqrl.wire.spaces import MASK_KEY, EnvSpec

MAX_SIZE = 10**7


def declared_spec(config: Config) -> EnvSpec:
    env = config.env
    observation, action = _space(env.observation, "env.observation"), _space(env.action, "env.action")
    if isinstance(observation, spaces.Dict) and MASK_KEY in observation.spaces:
        raise BadInput(f"Leave {MASK_KEY} out of env.observation, and set env.masked = true.")
    return describe(observation, action, IN_INFO if env.masked else None)


def _space(table: Any, where: str) -> spaces.Space:
    match written.read_space(table, where):
        case written.Dict(spaces=items):
            return spaces.Dict({key: _space(item, f"{where}.spaces.{key}") for key, item in items.items()})
        case written.Tuple(spaces=parts):
            return spaces.Tuple([_space(item, f"{where}.spaces.{n}") for n, item in enumerate(parts)])
        case written.Discrete(n=n, start=start):
            return spaces.Discrete(n, start=start)
        case written.MultiDiscrete(nvec=nvec, start=start):
            counts = _whole(nvec, f"{where}.nvec", 1)
            if not counts.ndim:
                raise BadInput(f"{where}.nvec should be a list, such as [3, 5].")
            first = _shaped(_whole(start, f"{where}.start", -MAX_SIZE), counts.shape, f"{where}.start")
            return spaces.MultiDiscrete(counts, start=first)
        case written.MultiBinary(n=n):
            return spaces.MultiBinary(_small(_whole(n, f"{where}.n", 1).ravel().tolist(), f"{where}.n"))
        case box:
            assert isinstance(box, written.Box)
            return _box(box, where)


def _box(box: written.Box, where: str) -> spaces.Box:
    dtype = np.dtype(box.dtype)
    if dtype.kind == "f":
        least, most = -math.inf, math.inf
    else:  # bounds are kept as floats, which cannot tell the largest int64 from one more
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**62))
    low = _numbers(least if box.low is None else box.low, f"{where}.low")
    high = _numbers(most if box.high is None else box.high, f"{where}.high")
    if box.shape is None and not (low.ndim or high.ndim):
        raise BadInput(f"{where} needs a shape, such as shape = [4], or lists as its bounds.")
    shape = _small(list(low.shape or high.shape) if box.shape is None else box.shape, f"{where}.shape")
    low, high = _shaped(low, shape, f"{where}.low"), _shaped(high, shape, f"{where}.high")
    if (low > high).any() or np.isposinf(low).any() or np.isneginf(high).any():
        raise BadInput(f"{where}.low is above {where}.high, or a bound is infinite on the wrong side.")
    if dtype.kind != "f" and any(((x < least) | (x > most) | (x != np.floor(x))).any() for x in (low, high)):
        raise BadInput(f"The bounds of {where} should be whole numbers from {least} to {most}, for {dtype}.")
    with np.errstate(over="ignore"):
        return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)


def _numbers(value: Any, where: str) -> np.ndarray:
    try:
        if not np.isnan(numbers := np.array(value, np.float64)).any():
            return numbers
    except (ValueError, TypeError, OverflowError):
        pass
    raise BadInput(f"{where} = {value!r:.80}: should be a number, or lists of numbers of equal lengths.")


def _whole(value: Any, where: str, least: int) -> np.ndarray:
    numbers = _numbers(value, where)
    if not numbers.size or ((numbers < least) | (numbers > MAX_SIZE) | (numbers != np.floor(numbers))).any():
        raise BadInput(f"{where} = {value!r:.80}: should be whole numbers from {least:,} to {MAX_SIZE:,}.")
    return numbers.astype(np.int64)


def _small(shape: list[int], where: str) -> tuple[int, ...]:
    if len(shape) > MAX_DIMENSIONS or math.prod(shape) > MAX_SIZE:
        raise BadInput(f"{where} is over the limit of {MAX_DIMENSIONS} dimensions and {MAX_SIZE:,} numbers.")
    return tuple(shape)


def _shaped(values: np.ndarray, shape: tuple[int, ...], where: str) -> np.ndarray:
    if values.ndim and values.shape != shape:
        raise BadInput(f"{where} has shape {list(values.shape)}. Give one number, or shape {list(shape)}.")
    return np.broadcast_to(values, shape).copy()
