"""Reads the steps of an `.npz` file with D4RL's arrays, a block at a time and with no pickle."""

import functools
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from mqrl.errors import BadInput
from mqrl.run.demos.steps import Steps, block_steps
from mqrl.wire.spaces import EnvSpec, Leaf

# What each array may be called, in any case. A part of a Dict or Tuple is NAME/KEY or NAME.KEY.
OBSERVATIONS = ("observations", "observation", "obs", "states")
NEXT_OBSERVATIONS = ("next_observations", "next_observation", "next_obs", "next_states")
ACTIONS = ("actions", "action", "acts")
REWARDS = ("rewards", "reward", "rews")
TERMINALS = ("terminals", "terminal", "terminations", "terminated", "terminateds")
DONES = ("dones", "done")
TIMEOUTS = ("timeouts", "timeout", "truncations", "truncated", "truncateds")
MASKS = ("action_masks", "action_mask")


def read_npz(path: str, spec: EnvSpec) -> Iterator[Steps]:
    """Yields the file's steps in order, or raises BadInput if they cannot be told apart."""
    try:
        # Opened apart, since a ZipFile keeps its own file open for as long as any array refers to it.
        with Path(path).open("rb") as file, zipfile.ZipFile(file) as archive:
            yield from _Log(archive, Path(path).name, spec).blocks()
    except FileNotFoundError:
        raise BadInput(f"There is no file {path} for start.demos.") from None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(
            f"Cannot read {path}: {error}. Write it with numpy.savez or savez_compressed."
        ) from None


class _Array:
    """One array of the file, which is read from its first row on."""

    def __init__(self, archive: zipfile.ZipFile, member: str, file: str, *, is_one_step: bool) -> None:
        self.name, self._stream = member.removesuffix(".npy"), archive.open(member)
        is_first_format = npy.read_magic(self._stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
        self.shape, by_column, self._dtype = read_header(self._stream)
        if self._dtype.hasobject:
            raise BadInput(
                f"{self.name!r} in {file} holds Python objects, and mqrl loads no pickle. Save one array of "
                f"numbers with a row for each step: join episodes with numpy.concatenate, convert a table "
                f"with astype(float), and give each key of a dict an array such as '{self.name}/KEY'."
            )
        if not self.shape:
            raise BadInput(f"{self.name!r} in {file} is a single value. It needs a row for each step.")
        if archive.getinfo(member).file_size - self._stream.tell() < self.size * self._dtype.itemsize:
            raise EOFError(f"{self.name!r} is cut short")
        while not is_one_step and len(self.shape) > 1 and self.shape[0] == 1:  # a row vector, or one batch
            self.shape = self.shape[1:]
        self._ahead = np.zeros((0, *self.shape[1:]), self._dtype)  # read, and not yet taken
        if by_column:  # so its rows cannot be read one after another
            self._ahead = np.frombuffer(self._stream.read(), self._dtype).reshape(self.shape, order="F")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def peek(self, count: int) -> np.ndarray:
        """Returns the next rows, or as many as are left."""
        if (size := (count - len(self._ahead)) * math.prod(self.shape[1:]) * self._dtype.itemsize) > 0:
            more = np.frombuffer(self._stream.read(size), self._dtype).reshape(-1, *self.shape[1:])
            self._ahead = np.concatenate([self._ahead, more])
        return self._ahead[:count]

    def take(self, count: int) -> np.ndarray:
        rows, self._ahead = self.peek(count), self._ahead[count:]
        return rows


class _Log:
    """The arrays of one file, matched with the spaces."""

    def __init__(self, archive: zipfile.ZipFile, file: str, spec: EnvSpec) -> None:
        self._archive, self._file, self._size = archive, file, block_steps(spec)
        self._is_one_step = False
        self._reward = self._require(REWARDS)
        self._is_one_step = self._reward.size == 1
        self._obs = [self._require(OBSERVATIONS, leaf) for leaf in spec.observation.leaves]
        self._action = [self._require(ACTIONS, leaf) for leaf in spec.action.leaves]
        masks = (self._find(OBSERVATIONS, spec.mask_name), self._find(MASKS)) if spec.mask_in else ()
        self._mask = next((array for array in masks if array is not None), None)
        self._count = len(self._reward)
        if not self._count:
            raise BadInput(f"{file} has no steps.")
        for array in self._action:
            self._require_rows(array, self._count)
        self._terminated, self._truncated = self._flags()
        self._ends = np.flatnonzero(self._terminated | self._truncated)
        self._has_timeouts = self._truncated.any()
        episodes = int(np.count_nonzero(self._ends < self._count - 1)) + 1
        self._require_rows(self._obs[0], self._count, self._count + 1, self._count + episodes)
        self._has_finals = len(self._obs[0]) > self._count + 1  # each episode's last, after its steps
        for array in self._obs:
            self._require_rows(array, len(self._obs[0]))
        if self._mask is not None:
            self._require_rows(self._mask, self._count, len(self._obs[0]))
        found = [self._find(NEXT_OBSERVATIONS, leaf.name) for leaf in spec.observation.leaves]
        self._next = [array for array in found if array is not None and not self._has_finals]
        self._next = self._next if len(self._next) == len(found) else []
        for array, own in zip(self._next, self._obs, strict=False):
            self._require_rows(array, self._count, self._count - 1)
            if math.prod(array.shape[1:]) != math.prod(own.shape[1:]):
                raise BadInput(f"In {file}, {array.name!r} is {array.shape}, and {own.name!r} {own.shape}.")

    def blocks(self) -> Iterator[Steps]:
        for first in range(0, self._count, self._size):
            rows = np.arange(first, min(first + self._size, self._count))
            terminated, truncated = self._terminated[rows], self._truncated[rows]
            scored = terminated | truncated
            after = [array.take(len(rows)) for array in self._next]
            leaps = self._leaps(after, len(rows)) & ~scored
            truncated[-1] |= rows[-1] == self._count - 1
            steps = Steps(
                [self._observed(array, scored) for array in self._obs],
                [array.take(len(rows)) for array in self._action],
                None if self._mask is None else self._observed(self._mask, scored),
                self._reward.take(len(rows)),
                terminated,
                truncated,
                scored,
                functools.partial(self._place, rows),
            )
            yield self._with_leaps(steps, rows, leaps, after) if leaps.any() else steps
        for array in self._obs:
            array.take(1)  # any last observation, since a checksum is compared only at an array's end

    def _observed(self, array: _Array, ends: np.ndarray) -> np.ndarray:
        """Takes the rows at which steps were taken, and passes over any that only close an episode."""
        if len(array) <= self._count + 1:
            return array.take(len(ends))
        return array.take(len(ends) + int(ends.sum()))[np.arange(len(ends)) + ends.cumsum() - ends]

    def _leaps(self, after: list[np.ndarray], count: int) -> np.ndarray:
        """Returns which of the next steps led to another observation than the following row has."""
        leaps = np.zeros(count, bool)
        for array, led_to in zip(self._obs, after, strict=False):
            following = array.peek(count + 1)[1 : len(led_to) + 1]
            if len(following) and {following.dtype.kind, led_to.dtype.kind} <= set("fiub"):
                ours, theirs = (
                    own[: len(following)].reshape(len(following), -1) for own in (following, led_to)
                )
                leaps[: len(following)] |= ~np.isclose(ours, theirs).all(axis=1)
        return leaps

    def _with_leaps(
        self, steps: Steps, rows: np.ndarray, leaps: np.ndarray, after: list[np.ndarray]
    ) -> Steps:
        """Ends an episode after each leap, with one more row for the observation that it led to.

        If most steps leap, the rows are not in the order of play, and tell nothing of returns.
        """
        is_in_order = leaps.mean() <= 0.5
        if is_in_order and not self._has_timeouts:  # with those, a leap more likely shows a wrong value
            self._ends = np.insert(self._ends, self._ends.searchsorted(rows[leaps]), rows[leaps])
        taken = np.repeat(np.arange(len(rows)), 1 + leaps)
        added = np.diff(taken, prepend=-1) == 0
        obs = [
            own[taken].astype(np.result_type(own, other)) for own, other in zip(steps.obs, after, strict=True)
        ]
        for own, led_to in zip(obs, after, strict=True):
            own[added] = led_to[np.flatnonzero(leaps)].reshape(own[added].shape)
        reward, mask = steps.reward[taken], None if steps.mask is None else steps.mask[taken]
        reward[added] = 0
        if mask is not None:
            mask[added] = 1
        flags = steps.terminated[taken], np.where(leaps[taken], added, steps.truncated[taken])
        scored = (steps.scored[taken] | added) & is_in_order
        action, place = [own[taken] for own in steps.action], functools.partial(self._place, rows[taken])
        return Steps(obs, action, mask, reward, *flags, scored, place)

    def _place(self, rows: np.ndarray, n: int) -> str:
        episode = int(self._ends.searchsorted(row := int(rows[n])))
        return f"episode {episode}, step {row - (self._ends[episode - 1] + 1 if episode else 0)} (row {row})"

    def _flags(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each step terminated its episode, and whether it was cut short there."""
        terminals, dones, timeouts = (self._find(names) for names in (TERMINALS, DONES, TIMEOUTS))
        if terminals is None and dones is None and timeouts is None:
            raise self._lacking(TERMINALS[0])
        terminal, done, timeout = map(self._as_flags, (terminals, dones, timeouts))
        # `dones` is true at any end, as in Gym and Stable-Baselines3.
        terminated = done & ~timeout if terminals is None else terminal
        return terminated, (timeout | done) & ~terminated

    def _as_flags(self, array: _Array | None) -> np.ndarray:
        if array is None:
            return np.zeros(self._count, bool)
        self._require_rows(array, self._count)
        if math.prod(array.shape[1:]) != 1:
            raise BadInput(
                f"{array.name!r} in {self._file} has shape {array.shape}, and needs one flag for each step. "
                "Join the steps of all episodes and environments into one run of rows."
            )
        flags = array.take(self._count).reshape(-1)
        if not (fit := np.isin(flags, (0, 1))).all():
            row = int(fit.argmin())
            raise BadInput(
                f"Row {row} of {array.name!r} in {self._file} is {flags[row].item()!r}, and not 0 or 1."
            )
        return flags.astype(bool)

    def _require_rows(self, array: _Array, *allowed: int) -> None:
        if len(array) not in allowed:
            raise BadInput(
                f"In {self._file}, {array.name!r} has {len(array):,} rows, and {self._reward.name!r} has "
                f"{self._count:,}. Each step needs a row of each."
            )

    def _require(self, names: Sequence[str], leaf: Leaf | None = None) -> _Array:
        key = leaf.name if leaf else ""
        if (array := self._find(names, key)) is None:
            raise self._lacking(f"{names[0]}/{key}" if key else names[0])
        return array

    def _find(self, names: Sequence[str], key: str = "") -> _Array | None:
        for name in names:
            for member in self._archive.namelist():
                found, *rest = re.split(r"[/.]", member.removesuffix(".npy").strip())
                if found.lower() == name and rest == (re.split(r"[/.]", key) if key else []):
                    return _Array(self._archive, member, self._file, is_one_step=self._is_one_step)
        return None

    def _lacking(self, name: str) -> BadInput:
        held = ", ".join(member.removesuffix(".npy") for member in self._archive.namelist())
        return BadInput(
            f"{self._file} has no array {name!r}. It has: {held or 'none':.300}. It needs observations, "
            "actions, rewards, and terminals or timeouts, each with a row for each step."
        )
