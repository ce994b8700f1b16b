"""The workloads as Stable-Baselines3 processes."""

import functools
from pathlib import Path

from benchmarks import workloads
from benchmarks.peers.environment import offline_python
from benchmarks.processes import Finished, run_tree
from benchmarks.workloads import Run

NAME = "Stable-Baselines3"
REQUIREMENTS = ("stable-baselines3==2.9.2", "gymnasium==1.4.0", "ale-py==0.12.1")
SCRIPT = Path(__file__).with_name("sb3_train.py")


def w1(seed: int) -> Run:
    finished = _train("w1", seed, workloads.W1_MEASURE_S, sample_memory=True)
    return Run(seed, finished.report["steps"], finished.report["seconds"], peak_pss_mb=finished.peak_pss_mb)


def w2(seed: int) -> Run:
    finished = _train("w2", seed, workloads.W2_LIMIT_S, "--target-return", str(workloads.W2_TARGET_RETURN))
    return Run(seed, finished.report["steps"], finished.wall_s, solved=finished.report["solved"])


def w3(seed: int) -> Run:
    finished = _train("w3", seed, workloads.W3_LIMIT_S, f"--target-return={workloads.W3_TARGET_RETURN}")
    return Run(seed, finished.report["steps"], finished.wall_s, solved=finished.report["solved"])


def w3_rate(seed: int) -> Run:
    finished = _train("w3-rate", seed, workloads.W3_MEASURE_S)
    return Run(seed, finished.report["steps"], finished.report["seconds"])


def w4(seed: int) -> Run:
    finished = _train("w4", seed, workloads.W4_MEASURE_S)
    return Run(seed, finished.report["steps"], finished.report["seconds"])


def versions() -> dict[str, str]:
    """Also installs the peer, and loads it into the page cache so that its first timed run is not cold."""
    return run_tree([*_script(), "versions"], timeout_s=workloads.OVERRUN_S).report


@functools.cache
def _script() -> list[str]:
    return [*offline_python("sb3", REQUIREMENTS), "-I", str(SCRIPT)]


def _train(workload: str, seed: int, limit_s: float, *options: str, sample_memory: bool = False) -> Finished:
    command = [*_script(), workload, "--seed", str(seed), "--seconds", str(limit_s), *options]
    return run_tree(command, timeout_s=limit_s + workloads.OVERRUN_S, sample_memory=sample_memory)
