"""What demonstrations save: `mqrl train` from a mediocre controller and without it, and offline from Minari.

Versions are taken from the live run every so many steps, and scored on the evaluator's 20 seeds. A run ends
at the first that meets the target. One without demonstrations also ends at three times the steps of the run
with them. Each result is kept in --folder as it comes, so the same command goes on after it is stopped.
"""

import contextlib
import functools
import json
import os
import queue
import statistics
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import RUN, Live, finish, live, train_words
from benchmarks.markdown import grid
from benchmarks.processes import exit_status
from mqrl.acting.evaluation import FIRST_SEED
from mqrl.broker.view import read_view
from mqrl.config.imports import load_object
from mqrl.errors import MqrlError
from mqrl.evaluator.scoring import Scorer
from mqrl.fleet.location import RunLocation
from mqrl.run.actors import check_envs, make_envs
from mqrl.run.record import open_run
from mqrl.run.stored.versions import fetch_part, load_version
from mqrl.store import open_store
from mqrl.wire.tensors import Tensors, load_tensors

ROOT = Path(__file__).parents[1]
EPISODES, LOGGED_EPISODES = 20, 20
POLL_S, LIMIT_S = 0.05, 1800
INVENTORY, CONTROLLERS = "examples/inventory.py", "benchmarks/controllers.py"


@dataclass(frozen=True)
class Task:
    env: str
    algo: str
    controller: str
    most_steps: int
    every_steps: int = 0  # between two scores; an offline run has only its last


ONLINE = {
    "lunar-ppo": Task("LunarLander-v3", "ppo", f"{CONTROLLERS}:lander", 100_000, 4096),
    "inventory-ppo": Task(f"{INVENTORY}:Inventory", "ppo", f"{INVENTORY}:base_stock", 50_000, 2048),
    "lunar-sac": Task("LunarLanderContinuous-v3", "sac", f"{CONTROLLERS}:continuous_lander", 30_000, 1024),
    "inventory-sac": Task(f"{INVENTORY}:Inventory", "sac", f"{INVENTORY}:base_stock", 10_000, 256),
}
OFFLINE = {
    "offline-cartpole": Task("CartPole-v1", "dqn", f"{CONTROLLERS}:pole", 10_000),
    "offline-pendulum": Task("Pendulum-v1", "sac", f"{CONTROLLERS}:pendulum", 1000),
}


def make_env(task: Task) -> gym.Env:
    return load_object(task.env)() if ":" in task.env else gym.make(task.env)


def mean_return(
    env: gym.Env, act: Callable[[Any], Any], first_seed: int = FIRST_SEED, episodes: int = EPISODES
) -> float:
    total = 0.0
    for seed in range(first_seed, first_seed + episodes):
        (obs, _), over = env.reset(seed=seed), False
        while not over:
            action = env.action_space.dtype.type(act(obs)).reshape(env.action_space.shape)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, over = total + float(reward), terminated or truncated
    return total / episodes


@functools.cache
def anchors(task: Task) -> dict[str, float]:
    """Returns the scores of random play and of the controller, and the target."""
    env, controller, target = make_env(task), load_object(task.controller), 200.0
    env.action_space.seed(0)
    if task.env.startswith(INVENTORY):  # the best level's cost, and 5% more
        target = 1.05 * max(mean_return(env, functools.partial(controller, level=n)) for n in range(24, 33))
    random = mean_return(env, lambda _: env.action_space.sample())
    return {"random": random, "controller": mean_return(env, controller), "target": target}


@contextlib.contextmanager
def scoring(store: Path) -> Iterator[Callable[[Tensors], float]]:
    record = open_run(open_store(store), RUN)[1]
    with contextlib.closing(make_envs(record, EPISODES, 0, lambda: None)) as envs:
        check_envs(record, envs)
        scorer = Scorer(record, envs, lambda: None)
        yield lambda weights: scorer.score(weights, EPISODES).mean


def versions(run: Live, every_steps: int) -> Iterator[tuple[int, Tensors]]:
    """Yields the first trained version and one every so many steps, however long each is kept waiting."""
    place, taken = RunLocation(open_store(run.folder.parent), RUN, None), queue.Queue[tuple[int, Tensors]]()
    objects, record = open_run(place.store, RUN)
    broker, done = place.live_broker(objects, record), threading.Event()

    def take() -> None:
        due = 0
        while not done.wait(POLL_S):
            with contextlib.suppress(MqrlError):  # a newer version has taken its place
                view = read_view(broker)
                steps = json.loads(view.state.get("summary", "{}")).get("trained_steps", 0)
                if view.version and steps and steps >= due and not view.awaits_clone:
                    taken.put((steps, load_tensors(fetch_part(broker, objects, view.version, "acting"))))
                    due = steps - steps % every_steps + every_steps

    threading.Thread(target=take, daemon=True).start()
    try:
        while True:
            run.tree.wait_for(taken.qsize, "a version", LIMIT_S, POLL_S)
            yield taken.get()
    finally:
        done.set()


def online(task: Task, seed: int, most_steps: int, *settings: str) -> dict[str, Any]:
    """Returns the scores by steps, and the steps of the first that met the target, if any did."""
    curve, arguments = [], [task.env, "--algo", task.algo, "--set=eval.enabled=false", *settings]
    with live(arguments, seed) as run, scoring(run.folder.parent) as score:
        for steps, weights in versions(run, task.every_steps):
            curve.append((steps, score(weights)))
            print(f"  {steps:,} steps: {curve[-1][1]:.0f}", file=sys.stderr, flush=True)
            if (reached := curve[-1][1] >= anchors(task)["target"]) or steps >= most_steps:
                break
    return {"curve": curve, "steps": steps if reached else None}


def offline(task: Task, seed: int) -> dict[str, Any]:
    """Has Minari's collector log the controller, and returns the score of a run that trains on that alone."""
    import minari

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        os.environ["MINARI_DATASETS_PATH"] = folder
        env = minari.DataCollector(make_env(task))
        mean_return(env, load_object(task.controller), 1000 * seed, LOGGED_EPISODES)
        env.create_dataset("logs-v0")
        settings = ("start.demos=minari:logs-v0", "algo.offline=true", "eval.enabled=false")
        arguments = [task.env, "--steps", str(task.most_steps), *(f"--set={each}" for each in settings)]
        with train_words(arguments, seed) as (words, run):
            assert finish(words, LIMIT_S).report["algo"] == task.algo
            with scoring(run.parent) as score:
                return {"score": score(load_version(open_run(open_store(run.parent), RUN)[0], "latest")[1])}


def kept(file: Path, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if not file.exists():
        print(file.stem, file=sys.stderr, flush=True)
        (draft := file.with_suffix(".new")).write_text(json.dumps(measure()))
        draft.replace(file)
    return json.loads(file.read_text())


def online_row(name: str, seed: int, folder: Path, *, baseline: bool) -> list[str]:
    task = ONLINE[name]
    run = functools.partial(online, task, seed)
    cloned = kept(
        folder / f"{name}-{seed}.json", lambda: run(task.most_steps, f"--set=start.demos={task.controller}")
    )
    most = 3 * (cloned["steps"] or task.most_steps)
    plain = kept(folder / f"{name}-{seed}-without.json", lambda: run(most)) if baseline else None
    scores, marks = [score for _, score in cloned["curve"]], anchors(task)
    floor = marks["controller"] - (marks["controller"] - marks["random"]) / 5
    figures = (marks["controller"], floor, marks["target"], scores[0], min(scores), scores[-1])
    steps = [
        own and (f"{own['steps']:,}" if own["steps"] else f"over {own['curve'][-1][0]:,}")
        for own in (cloned, plain)
    ]
    return [name, str(seed), *(f"{figure:.0f}" for figure in figures), steps[0], steps[1] or ""]


def offline_row(name: str, seeds: list[int], folder: Path) -> list[str]:
    task = OFFLINE[name]
    scores = [kept(folder / f"{name}-{n}.json", functools.partial(offline, task, n))["score"] for n in seeds]
    random, author = (anchors(task)[key] for key in ("random", "controller"))
    share = (statistics.mean(scores) - random) / (author - random)
    return [
        name,
        f"{random:.0f}",
        f"{author:.0f}",
        ", ".join(f"{score:.0f}" for score in scores),
        f"{share:.0%}",
    ]


def main() -> int:
    parser = parser_of("demonstrations", __doc__)
    add_names(parser, "task", [*ONLINE, *OFFLINE])
    parser.add_argument(
        "--folder", type=Path, default=Path("build/demonstrations"), help="empty it after a change"
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--no-baselines", action="store_true", help="leave out the runs without demonstrations"
    )
    asked = parser.parse_args()
    names = asked.names or [*ONLINE, *OFFLINE]

    def benchmark() -> int:
        (folder := asked.folder.resolve()).mkdir(parents=True, exist_ok=True)
        os.chdir(ROOT)
        runs = [(name, seed) for name in names if name in ONLINE for seed in asked.seeds]
        if rows := [online_row(*run, folder, baseline=not asked.no_baselines) for run in runs]:
            scores = ["controller", "floor", "target", "first score", "lowest", "last"]
            print(grid(["task", "seed", *scores, "steps", "steps without"], rows), end="\n\n")
        if rows := [offline_row(name, asked.seeds, folder) for name in names if name in OFFLINE]:
            print(grid(["task", "random play", "author", "score of each seed", "share"], rows), end="\n\n")
        print(f"Hardware: {machine.hardware()}")
        return 0

    return exit_status(benchmark)


if __name__ == "__main__":
    sys.exit(main())
