"""Who runs each workload, which figures are reported, and the targets that mqrl is held to."""

import functools
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from benchmarks import bare_envs, machine, mqrl_runs, workloads
from benchmarks.peers.peer import PEERS, RLLIB, SAMPLE_FACTORY, SB3, SBX, Peer
from benchmarks.workloads import Run

MQRL, NATIVE, CEILING = "mqrl", "mqrl, native vector env", "environments alone"
BFLOAT16 = "mqrl in bfloat16"
LIBRARIES = (MQRL, *(peer.name for peer in PEERS))
ON_CARTPOLE = (SB3, SAMPLE_FACTORY, RLLIB)
ON_MUJOCO = (SAMPLE_FACTORY, SBX, SB3)
BACKENDS = ("torch", "onnx", "auto")

Runners = Mapping[str, Callable[[int], Run]]  # each takes a seed, and a round calls each once


def _race(env_id: str, target_return: float) -> Runners:
    """W6, in which mqrl goes first, since its times set the peers' limit."""
    times: list[float] = []

    def ours(seed: int) -> Run:
        times.append((run := mqrl_runs.w6(seed, env_id, target_return)).seconds)
        return run

    def theirs(peer: Peer, seed: int) -> Run:
        limit_s = workloads.W6_PEER_FACTOR * statistics.median(times) if times else workloads.W6_LIMIT_S
        return peer.w6(seed, env_id, target_return, limit_s)

    return {MQRL: ours, **{peer.name: functools.partial(theirs, peer) for peer in ON_MUJOCO}}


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
    "w4": {
        SB3.name: SB3.w4,
        MQRL: lambda seed: mqrl_runs.w4(seed, "learner.precision=float32"),
        SAMPLE_FACTORY.name: SAMPLE_FACTORY.w4,
        **({BFLOAT16: mqrl_runs.w4} if machine.has_bfloat16() else {}),
    },
    "w5": {MQRL: mqrl_runs.w5, SBX.name: SBX.w5},
    **{name: _race(*task) for name, task in workloads.W6_TASKS.items()},
    "start": {MQRL: mqrl_runs.first_update, SB3.name: SB3.first_update},
    "w1-backends": {b: lambda seed, b=b: mqrl_runs.w1(seed, f"collector.backend={b}") for b in BACKENDS},
    "w4-backends": {b: lambda seed, b=b: mqrl_runs.w4(seed, f"collector.backend={b}") for b in BACKENDS},
}
AGAINST_PEERS = ("w1", "w2", "w3", "w4", "w5", *workloads.W6_TASKS, "start")


def seeds(workload: str, rounds: int | None) -> range:
    """One for each round."""
    return range(1, 1 + (rounds or (5 if workload in ("w2", "start") else 3)))


def runs_once(workload: str, runner: str) -> bool:
    """On W6, a peer's SAC is far from the score when it is stopped, and takes most of a round."""
    return workload in workloads.W6_TASKS and runner in (SBX.name, SB3.name)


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
W6 = tuple(
    Row(f"W6, {env_id} to {score:,.0f}: seconds", name, "seconds")
    for name, (env_id, score) in workloads.W6_TASKS.items()
)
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
    *W6,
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
    Target(W1, (SB3.name,), 2.8),
    Target(W1, (SAMPLE_FACTORY.name,), 1.5),
    Target(W1, (RLLIB.name,), 8.5),
    Target(W1, (CEILING,), 0.7),
    Target(W2, tuple(peer.name for peer in ON_CARTPOLE), 0.22),
    Target(W3, (SB3.name,), 0.12),
    Target(W4, (SB3.name, SAMPLE_FACTORY.name), 1.55),
    Target(W5, (SBX.name,), 1.2),
    *(Target(row, tuple(peer.name for peer in ON_MUJOCO), 1 / 2) for row in W6),
    Target(MEMORY, (SAMPLE_FACTORY.name,), 1 / 2),
    Target(START, (SB3.name,), 1),
)
