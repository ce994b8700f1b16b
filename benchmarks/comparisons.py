"""Who runs each workload, which figures are reported, and the targets that mqrl is held to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks import bare_envs, mqrl_runs
from benchmarks.peers.peer import PEERS, RLLIB, SAMPLE_FACTORY, SB3, SBX
from benchmarks.workloads import Run

MQRL, NATIVE, CEILING = "mqrl", "mqrl, native vector env", "environments alone"
LIBRARIES = (MQRL, *(peer.name for peer in PEERS))
ON_CARTPOLE = (SB3, SAMPLE_FACTORY, RLLIB)
BACKENDS = ("torch", "onnx", "auto")

Runners = Mapping[str, Callable[[int], Run]]  # each takes a seed, and a round calls each once

RUNNERS: dict[str, Runners] = {
    "w1": {
        NATIVE: lambda seed: mqrl_runs.w1(seed, "collector.vector=native"),
        CEILING: bare_envs.w1,
        MQRL: mqrl_runs.w1,
        **{peer.name: peer.w1 for peer in ON_CARTPOLE},
    },
    "w2": {
        NATIVE: mqrl_runs.w2,
        MQRL: lambda seed: mqrl_runs.w2(seed, "collector.vector=python"),
        **{peer.name: peer.w2 for peer in ON_CARTPOLE},
    },
    "w3": {MQRL: mqrl_runs.w3, SB3.name: SB3.w3},
    "w4": {SB3.name: SB3.w4, MQRL: mqrl_runs.w4, SAMPLE_FACTORY.name: SAMPLE_FACTORY.w4},
    "w5": {MQRL: mqrl_runs.w5, SBX.name: SBX.w5},
    "start": {MQRL: mqrl_runs.first_update, SB3.name: SB3.first_update},
    "w1-backends": {b: lambda seed, b=b: mqrl_runs.w1(seed, f"collector.backend={b}") for b in BACKENDS},
    "w4-backends": {b: lambda seed, b=b: mqrl_runs.w4(seed, f"collector.backend={b}") for b in BACKENDS},
}
AGAINST_PEERS = ("w1", "w2", "w3", "w4", "w5", "start")


def seeds(workload: str, rounds: int | None) -> range:
    """One for each round."""
    return range(1, 1 + (rounds or (5 if workload in ("w2", "start") else 3)))


@dataclass(frozen=True)
class Row:
    label: str
    workload: str
    figure: str
    """The attribute of `Run` that it reports."""

    @property
    def more_is_better(self) -> bool:
        return self.figure == "steps_per_s"


W1 = Row("W1, CartPole: steps/s", "w1", "steps_per_s")
MEMORY = Row("W1: peak summed PSS, MB", "w1", "peak_pss_mb")
W2 = Row("W2, solve CartPole: seconds", "w2", "seconds")
W3 = Row("W3, solve Pendulum with SAC: seconds", "w3", "seconds")
W4 = Row("W4, Pong from pixels: steps/s", "w4", "steps_per_s")
W5 = Row("W5, plain SAC: gradient steps/s", "w5", "steps_per_s")
START = Row("Command to first update: seconds", "start", "seconds")
ROWS = (
    W1,
    MEMORY,
    W2,
    Row("W2: env steps", "w2", "steps"),
    W3,
    Row("W3: env steps", "w3", "steps"),
    W4,
    W5,
    START,
)
BACKEND_ROWS = (
    Row("W1: steps/s", "w1-backends", "steps_per_s"),
    Row("W1: peak summed PSS, MB", "w1-backends", "peak_pss_mb"),
    Row("W4: steps/s", "w4-backends", "steps_per_s"),
)


@dataclass(frozen=True)
class Target:
    """A bound on mqrl's median divided by that of the best of these peers. mqrl must solve every seed."""

    row: Row
    peers: tuple[str, ...]
    ratio: float


TARGETS = (
    Target(W1, (SB3.name,), 2.5),
    Target(W1, (SAMPLE_FACTORY.name,), 1.5),
    Target(W1, (RLLIB.name,), 8),
    Target(W2, (SB3.name,), 1 / 3),
    Target(W2, tuple(peer.name for peer in ON_CARTPOLE), 1 / 2),
    Target(W3, (SB3.name,), 1 / 4),
    Target(W4, (SB3.name, SAMPLE_FACTORY.name), 1.7),
    Target(W5, (SBX.name,), 1.2),
    Target(MEMORY, (SAMPLE_FACTORY.name,), 1 / 2),
    Target(START, (SB3.name,), 1),
)
