"""Measures mqrl and its peers on the same cores, and writes speed.json, speed.md and speed.png."""

import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from benchmarks import machine, table, workloads
from benchmarks.arguments import add_names, parser_of
from benchmarks.comparisons import AGAINST_PEERS, MQRL, RUNNERS, Runners, runs_once, seeds
from benchmarks.peers.peer import PEERS
from benchmarks.processes import BenchmarkError, exit_status
from benchmarks.results import Part, Results, load, save
from benchmarks.workloads import Run

ROOT = Path(__file__).resolve().parents[1]
SHORT_NAMES = (MQRL, *(peer.folder for peer in PEERS))


def runners_of(workload: str, only: Collection[str]) -> Runners:
    """What is no peer's, such as the ceiling, goes with mqrl."""
    peers = {peer.name: peer.folder for peer in PEERS}
    return {name: run for name, run in RUNNERS[workload].items() if peers.get(name, MQRL) in only}


def turns(runners: Sequence[str], seeds: Sequence[int]) -> Iterator[tuple[str, int]]:
    """To and fro, so that a drifting machine affects every side alike."""
    for n, seed in enumerate(seeds):
        for runner in reversed(runners) if n % 2 else runners:
            yield runner, seed


def measure(chosen: dict[str, Runners], rounds: int | None, json_file: Path) -> bool:
    """Runs one process tree at a time. A run that fails is reported and left out; then it returns False."""
    results: Results = load(json_file) if json_file.exists() else {}
    needed = [peer for peer in PEERS if any(peer.name in runners for runners in chosen.values())]
    versions = {MQRL: machine.mqrl_versions(), **{peer.name: peer.versions() for peer in needed}}
    all_ran = True
    for workload, runners in chosen.items():
        its_seeds = seeds(workload, rounds)
        its_versions = {side: found for side, found in versions.items() if side == MQRL or side in runners}
        part = results[workload] = Part(machine.hardware(), its_versions, len(its_seeds))
        for runner, seed in turns(list(runners), its_seeds):
            if runs_once(workload, runner) and seed != its_seeds[0]:
                continue
            try:
                run = runners[runner](seed)
            except BenchmarkError as error:
                print(f"{workload} {runner}, seed {seed}: FAILED. {error}", file=sys.stderr)
                all_ran = False
                continue
            print(f"{workload} {runner}, seed {seed}: {_outcome(run)}", file=sys.stderr)
            part.runs.setdefault(runner, []).append(run)
            save(results, json_file)
    return all_ran


def _outcome(run: Run) -> str:
    ending = {None: f"{run.steps_per_s:,.0f} steps/s", True: "solved", False: "unsolved"}[run.solved]
    return f"{run.steps:,} steps in {run.seconds:.1f} s, {run.dropped_steps:,} dropped, {ending}"


def report(json_file: Path) -> None:
    # Only now: a library that this process shared with a run would lower that run's PSS.
    from benchmarks import chart

    results = load(json_file)
    print(text := table.markdown(results))
    json_file.with_suffix(".md").write_text(f"{table.HEADING}\n\n{text}\n")
    chart.draw(results, json_file.with_suffix(".png"))


def benchmark(chosen: dict[str, Runners], rounds: int | None, folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    all_ran = not chosen or measure(chosen, rounds, folder / "speed.json")
    report(folder / "speed.json")
    print(f"The files are in {folder}.", file=sys.stderr)
    return 0 if all_ran else 1


def main() -> int:
    parser = parser_of("speed", __doc__, workloads.__doc__)
    add_names(parser, "workload", RUNNERS, "those below")
    add = parser.add_argument
    add("--only", action="append", choices=SHORT_NAMES, help="run just this library; may be repeated")
    add("--rounds", type=int, metavar="N", help="of every workload (default: 3, and 5 for w2 and start)")
    add("--rebuild", action="store_true", help="run nothing, and make the table and chart from the JSON")
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="for the files; workloads that are not run again stay in them "
        "(default: docs, or build if only a part is run)",
    )
    args = parser.parse_args()
    is_part = bool(args.names or args.only or args.rounds)
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.rebuild and is_part:
        parser.error("--rebuild runs nothing, so it takes only --out")
    chosen = {}
    if not args.rebuild:
        if sys.platform != "linux":
            parser.error("the benchmark needs Linux, for network namespaces and PSS")
        names, only = args.names or AGAINST_PEERS, args.only or SHORT_NAMES
        if not (chosen := {name: runners for name in names if (runners := runners_of(name, only))}):
            parser.error(f"{' and '.join(only)} cannot run {' or '.join(names)}")
    folder = args.out or ROOT / ("build" if is_part else "docs")
    return exit_status(lambda: benchmark(chosen, args.rounds, folder))


if __name__ == "__main__":
    sys.exit(main())
