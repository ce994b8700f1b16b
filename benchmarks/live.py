"""A running `mqrl train` with an embedded Redis and a temporary store, watched from outside."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import redis

from benchmarks.processes import Finished, Tree, run_tree, running
from benchmarks.workloads import FIRST_UPDATE_POLL_S, OVERRUN_S
from mqrl.fleet.location import read_address, running_url

RUN = "benchmark"
MQRL_COMMAND = (sys.executable, "-m", "mqrl")
TARGET_NOT_REACHED = 3


class Live:
    def __init__(self, tree: Tree, folder: Path) -> None:
        self.tree, self.folder = tree, folder
        url = tree.wait_for(lambda: running_url(folder), "starting Redis", OVERRUN_S, FIRST_UPDATE_POLL_S)
        self.redis = redis.Redis.from_url(url)
        self._state_keys: list[bytes] = []

    def summary(self) -> dict[str, Any]:
        """The learner's last report. Its `steps` and `train_seconds` are of one instant: an update's end."""
        try:
            self._state_keys = self._state_keys or self.redis.keys("*:ctl:*:state")
            text = self._state_keys and self.redis.hget(self._state_keys[0], "summary")
        except redis.RedisError as error:
            raise self.tree.failure(f"lost its Redis ({error})") from None
        return json.loads(text or "{}")

    def await_first_update(self) -> None:
        self.tree.wait_for(lambda: self.summary().get("updates"), "an update", OVERRUN_S, FIRST_UPDATE_POLL_S)

    def consumed(self) -> int:
        return self.summary().get("steps", {}).get("consumed", 0)

    def kill_learner(self) -> bool:
        """Kills the leading learner, unless that is dead already."""
        holder = self.redis.hget(self.redis.keys("*:ctl:*:state")[0], "holder")
        about = holder and self.redis.hget(self.redis.keys("*:workers")[0], holder)
        try:
            return bool(about) and os.kill(json.loads(about)["pid"], signal.SIGKILL) is None
        except ProcessLookupError:
            return False

    def server(self) -> psutil.Process:
        return psutil.Process(read_address(self.folder)["pid"])


@contextlib.contextmanager
def train_words(arguments: Sequence[str], seed: int) -> Iterator[tuple[list[str], Path]]:
    """What follows `mqrl`, and the run's folder."""
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as store:
        yield ["train", *arguments, "--seed", str(seed), "--run", RUN, "--store", store], Path(store, RUN)


def assignments(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def environment() -> dict[str, str]:
    # MQRL_REDIS in the caller's shell would point the benchmark at a real server. Without byte code on
    # disk, each process would compile the package, which no installed one does.
    left_out = ("MQRL_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(left_out)}


def finish(words: Sequence[str], timeout_s: float) -> Finished:
    """Runs an `mqrl` command to its end. A target that is not reached is a result, and no failure."""
    command = [*MQRL_COMMAND, *words, "--json"]
    return run_tree(command, timeout_s=timeout_s, ok_statuses=(0, TARGET_NOT_REACHED), env=environment())


@contextlib.contextmanager
def live(arguments: Sequence[str], seed: int, variables: Mapping[str, str] | None = None) -> Iterator[Live]:
    """The run has no limit, and is stopped on leaving."""
    with (
        train_words(arguments, seed) as (words, folder),
        running([*MQRL_COMMAND, *words], {**environment(), **(variables or {})}) as tree,
    ):
        run = Live(tree, folder)
        with run.redis:
            yield run
