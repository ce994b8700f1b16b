"""Measures transport's share of the CPU time of collectors and the learner, on W1, W4 and W6 after warm-up.

Each process samples its main thread's stack for every 4 ms of CPU time that it uses, user and system.
A sample is transport if its stack passes through the queue's client, the intake, the publisher, the
broker or a codec: claiming and waiting for credit, fetching, encoding, compressing, pushing, reading,
decoding, checking and publishing. All the time of the Python threads beside the main one is transport too:
heartbeats, uploads and orders.

Two things are shown apart, as a trainer in one process has them too: checkpoints, and putting new weights
into the actor. The rest is environments, networks and the loops. Redis's own CPU time stands beside them,
as a share of the same total.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from benchmarks import machine, mqrl_runs, workloads
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import live
from benchmarks.markdown import grid
from benchmarks.processes import BenchmarkError, exit_status

TARGET = 0.05
ROLES = ("collector", "learner")
SAMPLER = Path(__file__).with_name("sampler")
WORKLOADS = {
    "w1": (mqrl_runs.w1_arguments, workloads.W1_WARM_S),
    "w4": (mqrl_runs.w4_arguments, workloads.W4_WARM_S),
    "w6": (lambda *settings: mqrl_runs.w6_arguments("HalfCheetah-v4", *settings), workloads.W5_WARM_S),
}

# Beginnings of frames, which read FILE:FUNCTION. The first kind that a stack has is its kind.
KINDS = {
    "checkpoints": ("learner/checkpointer.py:_start", "thread checkpoint"),
    "transport": (
        "run/queue_client.py:",
        "learner/intake.py:",
        "learner/publisher.py:",
        "learner/checkpointer.py:",
        "learner/loop.py:_tend",
        "learner/loop.py:_unblock",
        "broker/",
        "wire/segment.py:",
        "wire/tensors.py:",
        "thread ",
    ),
    "loading weights": ("collector/loop.py:_load",),
}


def classify(stack: str) -> tuple[str, str]:
    """Its kind, and its frames from the one that decides that."""
    frames = stack.split(";")
    for kind, marks in KINDS.items():
        for depth, frame in enumerate(frames):
            if frame.startswith(marks):
                return kind, ";".join(frames[depth:])
    return "rest", frames[-1]


def share(spent: Mapping[str, float], kind: str) -> float:
    return sum(seconds for stack, seconds in spent.items() if classify(stack)[0] == kind) / sum(
        spent.values()
    )


def measure(workload: str, settings: list[str], seconds: float) -> tuple[dict[str, Counter[str]], float]:
    """CPU seconds by role and stack, and Redis's."""
    arguments, warm_s = WORKLOADS[workload]
    with tempfile.TemporaryDirectory(prefix="mqrl-benchmark-") as folder:
        path = os.pathsep.join(filter(None, [str(SAMPLER), os.environ.get("PYTHONPATH")]))
        with live(arguments(*settings), 1, {"PYTHONPATH": path, "TRANSPORT_SAMPLES": folder}) as run:
            run.await_first_update()
            run.tree.let_run(warm_s)
            before, redis_before_s = _read(Path(folder)), sum(run.server().cpu_times()[:2])
            run.tree.let_run(seconds)
            after, redis_after_s = _read(Path(folder)), sum(run.server().cpu_times()[:2])
    for role in ROLES:
        after[role] -= before[role]
        if not any(classify(stack)[0] == "transport" and ":" in stack for stack in after[role]):
            raise BenchmarkError(f"No sample of a {role} was transport. Does KINDS still fit the code?")
    return after, redis_after_s - redis_before_s


def _read(folder: Path) -> dict[str, Counter[str]]:
    by_role: dict[str, Counter[str]] = {role: Counter() for role in ROLES}
    for file in folder.glob("*.json"):
        spent = json.loads(file.read_text())
        for role in ROLES:
            if any(f"{role}/loop.py:run" in stack for stack in spent):
                by_role[role].update(spent)
    return by_role


def _show_largest(role: str, spent: Counter[str], total_s: float, count: int) -> None:
    costs: Counter[str] = Counter()
    for stack, seconds in spent.items():
        kind, frames = classify(stack)
        first, *deeper = frames.split(";")
        costs[" > ".join([f"{kind}: {first}", *deeper[-1:]])] += seconds
    for name, seconds in costs.most_common(count):
        print(f"{seconds / total_s:7.2%}  {role} {name}", file=sys.stderr)


def benchmark(args: argparse.Namespace) -> int:
    headings = ["", "transport", f"under {TARGET:.0%}", "of collectors", "of the learner"]
    lines, met = [], []
    for workload in args.names or WORKLOADS:
        by_role, redis_s = measure(workload, args.set, args.seconds)
        both = sum(by_role.values(), Counter())
        for role, spent in by_role.items():
            _show_largest(role, spent, both.total(), args.largest)
        met.append(share(both, "transport") < TARGET)
        parts = [
            *(share(spent, "transport") for spent in by_role.values()),
            *(share(both, kind) for kind in ("checkpoints", "loading weights")),
            redis_s / both.total(),
        ]
        verdict = [f"{share(both, 'transport'):.1%}", "met" if met[-1] else "missed"]
        lines.append([workload.upper(), *verdict, *(f"{part:.1%}" for part in parts)])
    print(grid([*headings, "checkpoints", "loading weights", "Redis"], lines))
    print(f"\n- Hardware: {machine.hardware()}")
    return 0 if all(met) else 1


def main() -> int:
    parser = parser_of("transport", __doc__)
    add_names(parser, "workload", WORKLOADS)
    parser.add_argument("--seconds", type=float, default=30.0, help="of measuring (default: 30)")
    parser.add_argument(
        "--largest", type=int, default=0, metavar="N", help="list each role's N largest costs"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as in `mqrl train`")
    args = parser.parse_args()
    if args.seconds < 3:
        parser.error("--seconds must be at least 3, as samples are written once a second")
    return exit_status(lambda: benchmark(args))


if __name__ == "__main__":
    sys.exit(main())
