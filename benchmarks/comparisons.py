"""Who runs each workload, which figures are reported, and the targets that mqrl is held to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import mqrl_runs
from benchmarks.peers import sb3
from benchmarks.workloads import W2_SEEDS, W3_SEEDS, Run


@dataclass(frozen=True)
class Target:
    """A bound on mqrl's median divided by the peer's."""

    ratio: float
    at_most: bool = False

    def is_met(self, ratio: float) -> bool:
        return ratio <= self.ratio if self.at_most else ratio >= self.ratio


@dataclass(frozen=True)
class Row:
    label: str
    figure: str
    """The attribute of `Run` that the row reports."""
    ours: str
    peer: str | None = None
    target: Target | None = None


@dataclass(frozen=True)
class Comparison:
    runners: dict[str, Callable[[int], Run]]
    """Each takes a seed. A round calls every runner once."""
    seeds: tuple[int, ...]
    rows: tuple[Row, ...]


def comparisons(rounds: int, algo: str) -> dict[str, Comparison]:
    seeds = tuple(range(1, rounds + 1))
    return {"w1": _w1(seeds), "w2": _w2(algo), "w3": _w3(), "w4": _w4(seeds)}


def _w1(seeds: tuple[int, ...]) -> Comparison:
    runners = {
        "mqrl python": partial(mqrl_runs.w1, vector="python"),
        sb3.NAME: sb3.w1,
        "mqrl native": partial(mqrl_runs.w1, vector="native"),
    }
    rows = (
        Row("W1 CartPole, Python envs: steps/s", "steps_per_s", "mqrl python", sb3.NAME, Target(1.8)),
        Row("W1 CartPole, Python envs: peak summed PSS, MB", "peak_pss_mb", "mqrl python", sb3.NAME),
        Row("W1 CartPole, native vector env: steps/s", "steps_per_s", "mqrl native"),
    )
    return Comparison(runners, seeds, rows)


def _w2(algo: str) -> Comparison:
    runners = {
        "mqrl python": partial(mqrl_runs.w2, algo=algo, vector="python"),
        sb3.NAME: sb3.w2,
        "mqrl default": partial(mqrl_runs.w2, algo=algo),
    }
    title = f"W2 solve CartPole (mqrl: {algo})"
    rows = (
        Row(f"{title}, Python envs: seconds", "seconds", "mqrl python", sb3.NAME, Target(0.5, at_most=True)),
        Row(f"{title}, Python envs: env steps", "steps", "mqrl python", sb3.NAME),
        Row(f"{title}, default command: seconds", "seconds", "mqrl default"),
        Row(f"{title}, default command: env steps", "steps", "mqrl default"),
    )
    return Comparison(runners, W2_SEEDS, rows)


def _w3() -> Comparison:
    rate = f"{sb3.NAME}, same size"
    runners = {
        "mqrl": mqrl_runs.w3,
        sb3.NAME: sb3.w3,
        "mqrl, same size": mqrl_runs.w3_rate,
        rate: sb3.w3_rate,
    }
    rows = (
        Row("W3 solve Pendulum with SAC: seconds", "seconds", "mqrl", sb3.NAME, Target(0.333, at_most=True)),
        Row("W3 solve Pendulum with SAC: env steps", "steps", "mqrl", sb3.NAME),
        Row("SAC, 256x256, 256 samples: gradient steps/s", "steps_per_s", "mqrl, same size", rate),
    )
    return Comparison(runners, W3_SEEDS, rows)


def _w4(seeds: tuple[int, ...]) -> Comparison:
    row = Row("W4 Pong, ale-py's native vector env on both sides: steps/s", "steps_per_s", "mqrl", sb3.NAME)
    return Comparison({"mqrl": mqrl_runs.w4, sb3.NAME: sb3.w4}, seeds, (row,))


def backend_comparisons(rounds: int) -> dict[str, Comparison]:
    """mqrl against itself: each `collector.backend` beside `torch`."""
    seeds = tuple(range(1, rounds + 1))
    w1, w4 = (
        {backend: partial(run, backend=backend) for backend in ("onnx", "torch", "auto")}
        for run in (partial(mqrl_runs.w1, vector="python"), mqrl_runs.w4)
    )

    def rows(label: str, figure: str) -> tuple[Row, ...]:
        return tuple(Row(f"{label}, {backend}", figure, backend, "torch") for backend in ("onnx", "auto"))

    w1_rows = (*rows("W1 steps/s", "steps_per_s"), *rows("W1 peak summed PSS, MB", "peak_pss_mb"))
    return {
        "w1-backends": Comparison(w1, seeds, w1_rows),
        "w4-backends": Comparison(w4, seeds, rows("W4 steps/s", "steps_per_s")),
    }
