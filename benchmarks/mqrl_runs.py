"""The workloads as `mqrl train` commands, each with an embedded Redis and a temporary store."""

import os
import sys
import tempfile

from benchmarks import workloads
from benchmarks.processes import BenchmarkError, Finished, run_tree
from benchmarks.workloads import Run

TARGET_NOT_REACHED = 3
TRAIN_ONCE_ON_ROLLOUTS_OF_32 = ("collector.segment_steps=32", "algo.epochs=1", "algo.minibatches=1")


def w1(seed: int, *, vector: str, backend: str = "auto") -> Run:
    settings = _set(
        f"collector.backend={backend}",
        f"collector.vector={vector}",
        "collector.envs=64",
        "algo.batch_steps=2048",
        "network.hidden=[64,64]",
        *TRAIN_ONCE_ON_ROLLOUTS_OF_32,
    )
    arguments = ["CartPole-v1", "--collectors", "2", *settings]
    return _throughput(seed, _train(arguments, seed, workloads.W1_MEASURE_S, sample_memory=True))


def w2(seed: int, *, algo: str, vector: str | None = None) -> Run:
    arguments = ["CartPole-v1", "--algo", algo, "--target-return", str(workloads.W2_TARGET_RETURN)]
    if vector is not None:
        arguments += _set(f"collector.vector={vector}")
    finished = _train(arguments, seed, workloads.W2_LIMIT_S)
    steps = finished.report["steps"]
    return Run(seed, steps["consumed"], finished.wall_s, steps["dropped"], solved=finished.report["reached"])


def w3(seed: int) -> Run:
    arguments = ["Pendulum-v1", "--algo", "sac", f"--target-return={workloads.W3_TARGET_RETURN}"]
    finished = _train(arguments, seed, workloads.W3_LIMIT_S)
    steps = finished.report["steps"]
    return Run(seed, steps["consumed"], finished.wall_s, steps["dropped"], solved=finished.report["reached"])


def w3_rate(seed: int) -> Run:
    sizes = (
        "network.hidden=[256,256]",
        "algo.minibatch_size=256",
        "algo.samples_per_step=256",
        "algo.n_steps=1",
    )
    settings = _set(*sizes, "algo.warmup_steps=200", "eval.enabled=false")
    report = _train(["Pendulum-v1", "--algo", "sac", *settings], seed, workloads.W3_MEASURE_S).report
    return Run(seed, report["replay"]["gradient_steps"], report["train_seconds"])


def w4(seed: int, *, backend: str = "auto") -> Run:
    settings = _set("collector.envs=8", "algo.batch_steps=256", *TRAIN_ONCE_ON_ROLLOUTS_OF_32)
    arguments = ["ALE/Pong-v5", "--collectors", "1", *settings, *_set(f"collector.backend={backend}")]
    return _throughput(seed, _train(arguments, seed, workloads.W4_MEASURE_S))


def _set(*settings: str) -> list[str]:
    return [word for setting in settings for word in ("--set", setting)]


def _train(arguments: list[str], seed: int, limit_s: float, *, sample_memory: bool = False) -> Finished:
    # MQRL_REDIS or MQRL_RUN in the caller's shell would point the benchmark at a real run.
    env = {name: value for name, value in os.environ.items() if not name.startswith("MQRL_")}
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as store:
        options = ["--seed", str(seed), "--minutes", f"{limit_s / 60:.4f}", "--store", store, "--json"]
        return run_tree(
            [sys.executable, "-m", "mqrl", "train", *arguments, *options],
            timeout_s=limit_s + workloads.OVERRUN_S,
            sample_memory=sample_memory,
            ok_statuses=(0, TARGET_NOT_REACHED),
            env=env,
        )


def _throughput(seed: int, finished: Finished) -> Run:
    steps, train_s = finished.report["steps"], finished.report["train_seconds"]
    if not steps["consumed"] or not train_s:
        raise BenchmarkError(f"mqrl made no update in {finished.wall_s:.0f} s. Is the machine busy?")
    return Run(seed, steps["consumed"], train_s, steps["dropped"], finished.peak_pss_mb)
