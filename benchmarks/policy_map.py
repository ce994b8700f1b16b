"""Measures the policy map: memory as the policies grow in number, and a swap beside a rebuild."""

import contextlib
import functools
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Hashable
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import machine
from benchmarks.arguments import parser_of
from benchmarks.live import MQRL_COMMAND, assignments, environment, train_words
from benchmarks.processes import exit_status, running
from mqrl.api.policy import Policy
from mqrl.envs.make import make_batch
from mqrl.multiagent.trainer import Population
from mqrl.run.configure import load_config
from mqrl.run.record import Record, open_run
from mqrl.run.retry import Retrier
from mqrl.run.stored.policies import StoredPolicies
from mqrl.run.stored.versions import load_version
from mqrl.store import open_store
from mqrl.store.layout import RunStore

TARGET = f"{Path(__file__).with_name('tournament.py')}:Tournament"
SETTINGS = {
    "policies.all.agents": "*",
    "policies.all.separate": "true",
    "network.hidden": "[256,256]",
    "collector.envs": "2",
    "collector.segment_steps": "256",
    "algo.batch_steps": "2048",
    "eval.enabled": "false",
    "learner.device": "cpu",
}
CAPACITY = 4
MAX_GROWTH = 1.1
ROLES = ("learner", "collector")


def train(policies: int, spill: str, steps: int) -> dict[str, float]:
    """A real run. Gives each role's peak resident memory in MB, and how many policies found their answer."""
    settings = {"env.kwargs.players": policies, "policy_map.capacity": CAPACITY, "policy_map.spill": spill}
    arguments = [TARGET, "--steps", str(steps), "--collectors", "1"]
    arguments += assignments(*(f"{key}={value}" for key, value in (SETTINGS | settings).items()))
    peaks = dict.fromkeys(ROLES, 0.0)
    with (
        train_words(arguments, 1) as (words, folder),
        running([*MQRL_COMMAND, *words], environment()) as tree,
    ):
        while tree.process.poll() is None:
            _note_peaks(tree.process, peaks)
            time.sleep(0.1)
        if tree.process.returncode or not all(peaks.values()):
            raise tree.failure("failed")
        return {**peaks, "learned": _learned(folder.parent)}


def swap_ms(spill: str, repeats: int = 100) -> list[float]:
    """The median CPU time to change policies in a map of one: by a swap, and with modules built anew."""

    class Rebuilding(Population):
        def shape(self, key: str) -> Hashable:
            return key

    own = {
        "network.hidden": [256, 256],
        "env.kwargs.players": 2,
        "policy_map": {"capacity": 1, "spill": spill},
    }
    config = load_config(TARGET, SETTINGS | own)
    (envs := make_batch(config, 1)).reset(0)
    record, times = Record.first(config, envs.spec), ([], [])
    mapping = record.policies
    make = functools.partial(record.algorithm.make_policy_trainer, device=torch.device("cpu"))
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as store:
        policy_store = StoredPolicies(RunStore(open_store(store), "swaps"), Retrier())
        maps = [kind(mapping, config, policy_store, make).map for kind in (Population, Rebuilding)]
        for name in list(mapping) * (repeats // 2):
            for held, taken in zip(maps, times, strict=True):
                started = time.process_time()
                held[name]
                taken.append(time.process_time() - started)
    return [1000 * statistics.median(taken) for taken in times]


def _note_peaks(root: psutil.Process, peaks: dict[str, float]) -> None:
    with contextlib.suppress(psutil.Error, OSError):
        for child in root.children(recursive=True):
            status = Path(f"/proc/{child.pid}/status").read_text()
            for role in set(ROLES) & set(child.cmdline()):
                if peak := re.search(r"VmHWM:\s*(\d+)", status):
                    peaks[role] = max(peaks[role], int(peak[1]) * 1024 / 1e6)


def _learned(store: Path) -> int:
    objects, record = open_run(open_store(store), None)
    version = load_version(objects, "latest")
    policies = [Policy(record, *version, name) for name in record.mapping]
    cues = np.eye(2, dtype=np.float32)
    return sum(all(p.act(cues[bit])[0] == bit ^ n % 2 for bit in (0, 1)) for n, p in enumerate(policies))


def benchmark(counts: list[int], steps: int) -> int:
    torch.set_num_threads(1)
    print(machine.hardware())
    for spill in ("memory", "store"):
        swap, rebuild = swap_ms(spill)
        print(f"{spill}: a swap takes {swap:.2f} ms, and a rebuild {rebuild:.2f} ms ({rebuild / swap:.1f}x)")
    found = {}
    for spill in ("store", "memory"):
        for count in counts:
            own = found[spill, count] = train(count, spill, steps)
            memory = ", ".join(f"{role} {own[role]:.0f} MB" for role in ROLES)
            print(f"{spill}, {count} policies: {memory}; {own['learned']} learned their answer", flush=True)
    few, many = (found["store", count] for count in counts)
    return int(any(many[role] > MAX_GROWTH * few[role] for role in ROLES))


def main() -> int:
    parser = parser_of("policy_map", __doc__)
    parser.add_argument("--policies", type=int, nargs=2, default=[10, 100], metavar="N")
    parser.add_argument("--steps", type=int, default=12_000)
    args = parser.parse_args()
    return exit_status(lambda: benchmark(args.policies, args.steps))


if __name__ == "__main__":
    sys.exit(main())
