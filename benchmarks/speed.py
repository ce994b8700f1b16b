"""Measures mqrl against Stable-Baselines3 on the same cores, and prints a Markdown table."""

import argparse
import dataclasses
import json
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import machine, table, workloads
from benchmarks.comparisons import Comparison, backend_comparisons, comparisons
from benchmarks.peers import sb3
from benchmarks.processes import BenchmarkError
from benchmarks.workloads import Run


def interleave(comparison: Comparison) -> Iterator[tuple[str, Run]]:
    """Run one process tree at a time, taking turns so that a drifting machine affects every side alike."""
    order = list(comparison.runners)
    for seed in comparison.seeds:
        for runner in order:
            yield runner, comparison.runners[runner](seed)
        order.reverse()


def benchmark(chosen: dict[str, Comparison], json_file: Path | None) -> None:
    versions = {"mqrl": machine.mqrl_versions()}
    if any(sb3.NAME in comparison.runners for comparison in chosen.values()):
        versions[sb3.NAME] = sb3.versions()
    hardware = machine.hardware()
    runs: dict[str, dict[str, list[Run]]] = {name: {} for name in chosen}
    record = {"arguments": sys.argv[1:], "hardware": hardware, "versions": versions, "runs": runs}
    _save(record, json_file)
    for name, comparison in chosen.items():
        for runner, run in interleave(comparison):
            runs[name].setdefault(runner, []).append(run)
            print(f"{name} {runner}, seed {run.seed}: {_outcome(run)}", file=sys.stderr)
            # Saved after every run, so that a late failure keeps the earlier figures.
            _save(record, json_file)

    print(table.markdown(chosen, runs))
    print(f"\n- Hardware: {hardware}")
    for side, packages in versions.items():
        print(f"- {side}: " + ", ".join(f"{package} {version}" for package, version in packages.items()))


def _outcome(run: Run) -> str:
    ending = {None: f"{run.steps_per_s:,.0f} steps/s", True: "solved", False: "unsolved"}[run.solved]
    return f"{run.steps:,} steps in {run.seconds:.1f} s, {run.dropped_steps:,} dropped, {ending}"


def _save(record: dict[str, Any], json_file: Path | None) -> None:
    if json_file is not None:
        json_file.write_text(json.dumps(record, indent=2, default=dataclasses.asdict) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        epilog=workloads.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="w1, w2, w3, w4 (default: those four), w1-backends or w4-backends",
    )
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="runs of W1 and W4 (default: 3)")
    parser.add_argument("--algo", choices=["ppo", "impala"], default="ppo", help="mqrl's algorithm on W2")
    parser.add_argument("--json", type=Path, metavar="FILE", help="keep every run's figures in FILE")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    against_peers = comparisons(args.rounds, args.algo)
    known = against_peers | backend_comparisons(args.rounds)
    if unknown := [name for name in args.workloads if name not in known]:
        parser.error(f"no workload {unknown[0]!r}; choose from {', '.join(known)}")
    if sys.platform != "linux":
        parser.error("the benchmark needs Linux, for network namespaces and PSS")

    # A run has a session of its own, so it would outlive a benchmark that died without unwinding.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        benchmark({name: known[name] for name in args.workloads or against_peers}, args.json)
    except (BenchmarkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
