"""The workloads as `mqrl train` commands."""

import json

from benchmarks import workloads
from benchmarks.live import RUN, assignments, finish, live, train_words
from benchmarks.workloads import Run

TRAIN_ONCE_ON_ROLLOUTS_OF_32 = ("collector.segment_steps=32", "algo.epochs=1", "algo.minibatches=1")
PLAIN_SAC = {
    "network.hidden": [256, 256], "network.layer_norm": False, "algo.atoms": 1,
    "algo.minibatch_size": 256, "algo.samples_per_step": 256, "algo.actor_every_minibatches": 1,
    "algo.n_steps": 1, "algo.newest_of": 1, "algo.warmup_steps": 0,
}  # fmt: skip


def w1_arguments(*settings: str) -> list[str]:
    sizes = (
        "collector.vector=python",
        "collector.envs=64",
        "algo.batch_steps=2048",
        "network.hidden=[64,64]",
    )
    return [
        "CartPole-v1",
        "--collectors",
        "2",
        *assignments(*sizes, *TRAIN_ONCE_ON_ROLLOUTS_OF_32, *settings),
    ]


def w4_arguments(*settings: str) -> list[str]:
    sizes = ("collector.envs=8", "algo.batch_steps=256")
    return [
        "ALE/Pong-v5",
        "--collectors",
        "2",
        *assignments(*sizes, *TRAIN_ONCE_ON_ROLLOUTS_OF_32, *settings),
    ]


def w6_arguments(env_id: str, *settings: str) -> list[str]:
    # Only now: a library that this process shared with a run would lower that run's PSS.
    from benchmarks import unnamed

    return [f"{unnamed.__file__}:{unnamed.factory_name(env_id)}", *assignments(*settings)]


def w1(seed: int, *settings: str) -> Run:
    return _throughput(w1_arguments(*settings), seed, workloads.W1_WARM_S, workloads.W1_MEASURE_S)


def w2(seed: int, *settings: str) -> Run:
    return _solve(
        ["CartPole-v1", *assignments(*settings)], seed, workloads.W2_TARGET_RETURN, workloads.W2_LIMIT_S
    )


def w3(seed: int) -> Run:
    return _solve(["Pendulum-v1", "--algo", "sac"], seed, workloads.W3_TARGET_RETURN, workloads.W3_LIMIT_S)


def w4(seed: int, *settings: str) -> Run:
    return _throughput(w4_arguments(*settings), seed, workloads.W4_WARM_S, workloads.W4_MEASURE_S)


def w5(seed: int) -> Run:
    """Each step that is consumed earns one gradient step."""
    settings = assignments(*(f"{key}={json.dumps(value)}" for key, value in PLAIN_SAC.items()))
    arguments = ["HalfCheetah-v5", "--algo", "sac", *settings]
    return _throughput(arguments, seed, workloads.W5_WARM_S, workloads.W5_MEASURE_S)


def w6(seed: int, env_id: str, target_return: float) -> Run:
    """The evaluator says when, as it scores 10 episodes with no setting."""
    # Only now: a library that this process shared with a run would lower that run's PSS.
    from mqrl.run.record import open_run
    from mqrl.run.stored.best import best_score
    from mqrl.store import open_store

    with live(w6_arguments(env_id), seed) as run:
        run.await_first_update()
        objects, record = open_run(open_store(run.folder.parent), RUN)
        while run.tree.seconds < workloads.W6_LIMIT_S:
            run.tree.let_run(0.5)
            if (score := best_score(objects, record.task)) and score["mean"] >= target_return:
                return Run(seed, score["steps"], run.tree.seconds, solved=True)
        return Run(seed, run.consumed(), run.tree.seconds, solved=False)


def first_update(seed: int) -> Run:
    with live(["CartPole-v1"], seed) as run:
        run.await_first_update()
        seconds = run.tree.seconds
        return Run(seed, run.summary()["steps"]["consumed"], seconds)


def _solve(arguments: list[str], seed: int, target_return: float, limit_s: float) -> Run:
    """Times the whole command, with its last checkpoint and its exit."""
    limits = [f"--target-return={target_return}", "--minutes", f"{limit_s / 60:.4f}"]
    with train_words([*arguments, *limits], seed) as (words, _):
        finished = finish(words, limit_s + workloads.OVERRUN_S)
    steps = finished.report["steps"]
    return Run(seed, steps["consumed"], finished.wall_s, steps["dropped"], solved=finished.report["reached"])


def _throughput(arguments: list[str], seed: int, warm_s: float, measure_s: float) -> Run:
    with live(arguments, seed) as run:
        run.tree.watch_memory()
        run.await_first_update()
        run.tree.let_run(warm_s)
        before = run.summary()
        run.tree.let_run(measure_s)
        after = run.summary()
        consumed, dropped = (after["steps"][fate] - before["steps"][fate] for fate in ("consumed", "dropped"))
        if not consumed:
            raise run.tree.failure(f"made no update in {measure_s:.0f} s")
    return Run(
        seed, consumed, after["train_seconds"] - before["train_seconds"], dropped, run.tree.peak_pss_mb
    )
