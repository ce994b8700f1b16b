"""Lays out steps that came at any pace as segments.

A strip is consecutive steps of one episode under one version. Strips lie end to end in a segment's columns.
One that stops before its episode does is marked truncated, so the learner bootstraps there, and nothing
flows from one strip into the next.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mqrl.gateway.observations import Observations
from mqrl.wire.tensors import Tensors
from mqrl.wire.trajectory import TrajectorySchema


class Step(NamedTuple):
    obs: bytes  # a record of `Observations`
    state: bytes  # the memory before the step
    discrete: list[int]
    continuous: list[float]
    logp: float
    reward: float
    end: str | None
    next_obs: bytes


Strip = list[Step]
Column = list[Strip]


def lay_out(strips: list[Strip], schema: TrajectorySchema, observations: Observations) -> Iterator[Tensors]:
    """As few segments as will do. `episodes`, `info` and `stream` are blank."""
    length = min(max(*map(len, strips), -(-sum(map(len, strips)) // schema.envs)), schema.max_steps)
    columns = _with_memory(strips, length) if schema.state_size else _end_to_end(strips, length)
    columns += [[]] * (-len(columns) % schema.envs)
    for first in range(0, len(columns), schema.envs):
        yield _segment(columns[first : first + schema.envs], schema, observations)


def _end_to_end(strips: list[Strip], length: int) -> list[Column]:
    columns: list[Column] = []
    room = 0
    for strip in strips:
        while strip:
            if not room:
                columns.append([])
                room = length
            piece, strip = strip[:room], strip[room:]
            columns[-1].append(piece)
            room -= len(piece)
    return columns


def _with_memory(strips: list[Strip], length: int) -> list[Column]:
    """Only a column's first step has its memory stored, so all that may follow is an episode's start."""
    pieces = [strip[at : at + length] for strip in strips for at in range(0, len(strip), length)]
    columns = [[piece] for piece in pieces if any(piece[0].state)]
    gaps = sorted((length - len(column[0]), n) for n, column in enumerate(columns))
    for piece in sorted((piece for piece in pieces if not any(piece[0].state)), key=len, reverse=True):
        if (tightest := bisect.bisect_left(gaps, (len(piece), 0))) == len(gaps):
            gaps.append((length, len(columns)))
            columns.append([])
        room, n = gaps.pop(tightest)
        columns[n].append(piece)
        bisect.insort(gaps, (room - len(piece), n))
    return columns


def _segment(columns: list[Column], schema: TrajectorySchema, observations: Observations) -> Tensors:
    width, length = len(columns), max(sum(map(len, column)) for column in columns)
    grid = [observations.blank] * ((length + 1) * width)
    cells: list[int] = []  # of each step, in the flattened [T, B]
    terminated: list[int] = []
    finals: dict[int, bytes] = {}
    for n, column in enumerate(columns):
        at = n
        for piece in column:
            own = slice(at, at + len(piece) * width, width)
            grid[own] = [step.obs for step in piece]
            cells += range(own.start, own.stop, width)
            at, last = own.stop, piece[-1]
            if at_the_edge := at >= length * width:
                grid[at] = last.next_obs
            if last.end == "terminated":
                terminated.append(at - width)
            elif last.end or not at_the_edge:
                finals[at - width] = last.next_obs

    layout = replace(schema, envs=width).layout(length, len(finals))
    arrays = {name: np.zeros(*layout[name]) for name in layout if not name.startswith(("obs.", "final."))}
    steps = itertools.chain.from_iterable(itertools.chain.from_iterable(columns))
    values = dict(zip(Step._fields, zip(*steps, strict=True), strict=True))
    where = np.divmod(cells, width)
    for name, field in {
        "choice": "discrete",
        "real": "continuous",
        "logp": "logp",
        "reward": "reward",
    }.items():
        if arrays[name].size:
            arrays[name][where] = values[field]
    arrays["valid"][where] = True
    arrays["terminated"].flat[terminated] = arrays["truncated"].flat[list(finals)] = True
    if schema.state_size:
        states = [np.frombuffer(column[0][0].state, np.float32) for column in columns if column]
        arrays["state"][: len(states)] = states

    rows, masks = observations.arrays(grid)
    ends, final_mask = observations.arrays([finals[cell] for cell in sorted(finals)])
    for n, (leaf, final) in enumerate(zip(rows, ends, strict=True)):
        arrays[f"obs.{n}"], arrays[f"final.{n}"] = leaf.reshape(layout[f"obs.{n}"][0]), final
    if masks is not None and final_mask is not None:
        masks = masks.reshape(length + 1, width, -1)
        arrays |= {"mask": masks[:-1], "last_mask": masks[-1], "final_mask": final_mask}
    return arrays
