"""Slow simulators on default settings: how many copies are busy, and what a large fleet does to learning.

w7       PPO on a CartPole that takes 50 ms a step and sometimes stalls. The figure is env steps trained on a
         second, once the fleet has had 90 s to grow, beside Stable-Baselines3's with as many copies.
target   The seconds until that simulator scores 475, with nothing but the target given.
steps    The steps that PPO has consumed by the first version that scores the target, with 16 and 256 copies.
"""

import contextlib
import statistics
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import machine, sleepy, unnamed, workloads
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import MQRL_COMMAND, RUN, assignments, environment, finish, live, train_words
from benchmarks.peers.peer import SB3
from benchmarks.processes import exit_status, running, summed_pss_mb
from mqrl.envs.make import make_batch
from mqrl.errors import MqrlError
from mqrl.evaluator.scoring import Scorer
from mqrl.fleet.location import RunLocation
from mqrl.run.configure import load_config
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status
from mqrl.run.stored.versions import kept_versions, load_version
from mqrl.store import open_store

UNEVEN = f"{sleepy.__file__}:Uneven"
BUSY = 200
# The score to reach, the run's steps, and the updates between two versions that are scored.
TASKS = {"CartPole-v1": (475, 50_000, 1), "LunarLander-v3": (200, 300_000, 5), "Uneven": (475, 20_000, 1)}


def status_of(folder: Path) -> dict[str, Any]:
    """Is empty until the run is recorded and has its server."""
    with contextlib.suppress(MqrlError):
        place = RunLocation(open_store(folder.parent), folder.name, None)
        objects, record = open_run(place.store, place.run)
        if broker := place.live_broker(objects, record):
            with contextlib.closing(broker):
                return read_status(objects, record, broker)
    return {}


def w7(seed: int) -> str:
    with live([UNEVEN, "--algo", "ppo"], seed) as run:
        busy = {}
        while (at_s := run.tree.seconds) < workloads.W7_GROWTH_S:
            busy[at_s] = status_of(run.folder).get("busy_copies", 0)
            run.tree.let_run(1)
        before = run.summary()
        run.tree.let_run(workloads.W7_MEASURE_S)
        after, status, memory_mb = run.summary(), status_of(run.folder), summed_pss_mb(run.tree.process)
    ours = (after["steps"]["consumed"] - before["steps"]["consumed"]) / (
        after["train_seconds"] - before["train_seconds"]
    )
    full = next((f"after {at_s:.0f} s" for at_s, count in busy.items() if count >= BUSY), "not within 90 s")
    copies, steps, peer = status["copies"], status["steps"], SB3.w7(seed, status["copies"])
    return (
        f"{BUSY} busy {full}; then {status['busy_copies']:.0f} of {copies} busy, {ours:,.0f} steps/s, "
        f"{steps['dropped'] / steps['produced']:.1%} dropped, {memory_mb / copies:.1f} MB a copy in all; "
        f"{SB3.name} {peer.steps_per_s:,.0f} steps/s, {peer.peak_pss_mb / copies:.1f} MB a copy; "
        f"ratio {ours / peer.steps_per_s:.1f}. {status['scale']['reason']}"
    )


def target(seed: int) -> str:
    with train_words([UNEVEN, "--target-return", "475"], seed) as (words, _):
        done = finish(words, 900)
    return f"{done.report['algo']}, {done.wall_s:.0f} s, {done.report['steps']['consumed']:,} steps"


def steps_to_solve(task: str, collectors: int, seed: int) -> float:
    """The run is paused until all its collectors are there, or the first would do the work of the rest."""
    score, budget, every = TASKS[task]
    keep_all = assignments("publish.cache_mb=0", "publish.keep=100000", "eval.enabled=false")
    factory = UNEVEN if task == "Uneven" else f"{unnamed.__file__}:{unnamed.factory_name(task)}"
    arguments = [factory, "--algo", "ppo", "--steps", str(budget), *assignments("collector.envs=16")]
    with train_words([*arguments, "--collectors", str(collectors), *keep_all], seed) as (words, folder):
        where = ["--run", RUN, "--store", str(folder.parent)]
        finish(["init", *words[1:]], workloads.OVERRUN_S)
        finish(["pause", *where], workloads.OVERRUN_S)
        with running([*MQRL_COMMAND, "train", *where], environment()) as tree:
            tree.wait_for(lambda: status_of(folder).get("copies") == 16 * collectors, "its fleet", 300, 0.5)
            finish(["resume", *where], workloads.OVERRUN_S)
            tree.wait_for(lambda: tree.process.poll() is not None, "ending", 1800, 0.5)
        return next(
            (
                steps
                for steps, mean in _scores(folder, "CartPole-v1" if task == "Uneven" else task, every)
                if mean >= score
            ),
            float("inf"),
        )


def _scores(folder: Path, env: str, every: int) -> Iterator[tuple[int, float]]:
    """Yields the steps and the score of each of these versions, as the evaluator would find it."""
    objects, record = open_run(open_store(folder.parent), folder.name)
    with contextlib.closing(
        make_batch(load_config(env, {"collector.vector": "python"}), record.config.eval.episodes)
    ) as envs:
        scorer = Scorer(record, envs, lambda: None)
        for number in sorted(kept_versions(objects))[every::every]:  # a version for each update
            tensors = load_version(objects, str(number))[1]
            yield number * record.config.batch_size, scorer.score(tensors, envs.count).mean


def steps(seeds: range, tasks: Iterable[str]) -> Iterator[str]:
    for task in tasks:
        found = {collectors: [steps_to_solve(task, collectors, s) for s in seeds] for collectors in (1, 16)}
        few, many = map(statistics.median, found.values())
        yield f"{task}: 16 copies {found[1]}, 256 copies {found[16]}; the medians' ratio is {many / few:.2f}"


def main() -> int:
    parser = parser_of("copies", __doc__)
    add_names(parser, "part", ["w7", "target", "steps"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--task", action="append", choices=TASKS, help="of steps (default: all)")
    asked = parser.parse_args()
    seeds = range(1, asked.seeds + 1)
    parts = {"w7": map(w7, seeds), "target": map(target, seeds), "steps": steps(seeds, asked.task or TASKS)}

    def benchmark() -> int:
        for name in asked.names or parts:
            for line in parts[name]:
                print(f"{name}: {line}", flush=True)
        print(f"Hardware: {machine.hardware()}")
        return 0

    return exit_status(benchmark)


if __name__ == "__main__":
    sys.exit(main())
