"""LunarLander, trained with its preset while its processes are killed."""

import json
import random
import time
from collections import Counter
from pathlib import Path
from signal import SIGKILL
from typing import Any

from benchmarks.live import TARGET_NOT_REACHED
from benchmarks.processes import BenchmarkError
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from tests.chaos.hosts import Host, send
from tests.support.servers import wait_until

TARGET_RETURN = 200
KILL_EVERY_S = (15, 4)  # at the first pace, a quick run ends after one or two kills

_COMMAND_LINES = {
    "learner": "mqrl.fleet.child learner",
    "collector": "mqrl.fleet.child collector",
    "evaluator": "mqrl.fleet.child evaluator",
    "Redis": "redis.sock",
}


def train_under_fire(
    folder: Path, seed: int, minutes: float, every_s: float
) -> tuple[dict[str, Any], Counter[str]]:
    """The result of `mqrl train`, and the kills by role."""
    limits = ["--target-return", str(TARGET_RETURN), "--minutes", str(minutes)]
    arguments = ["train", "LunarLander-v3", *limits, "--seed", str(seed), "--run", "lunar", "--json"]
    draw, kills, roles = random.Random(seed), Counter[str](), []
    objects = RunStore(open_store(folder / "runs"), "lunar")
    with Host("train", arguments, folder, {}) as host:
        wait_until(lambda: not host.alive or objects.bundles("versions"), 120, "the first version")
        due = time.monotonic()
        deadline = due + 120 * minutes + 120  # the run's own limit leaves out the time that it is down
        while host.alive:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"The run is far past its limit of {minutes:g} minutes. See {host.log}.")
            if time.monotonic() >= due:
                # Shuffled rather than drawn, so that a quick run cannot be spared the learner's death.
                roles = roles or draw.sample(list(_COMMAND_LINES), len(_COMMAND_LINES))
                if found := host.running(_COMMAND_LINES[role := roles.pop()]):
                    send([draw.choice(found)], SIGKILL)
                    kills[role] += 1
                    due += every_s
            time.sleep(0.1)
        if (status := host.wait()) not in (0, TARGET_NOT_REACHED):
            raise BenchmarkError(f"`mqrl train` ended with status {status}:\n{host.log.read_text()[-3000:]}")
    return json.loads(host.output.read_text()), kills
