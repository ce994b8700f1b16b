"""Breaks running mqrl clusters on purpose, and prints a Markdown table of what that cost."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine, recovery
from benchmarks.arguments import add_names, parser_of
from benchmarks.chaos_lunar import KILL_EVERY_S, TARGET_RETURN, train_under_fire
from benchmarks.processes import exit_status
from tests.chaos.cluster import PROCESS_COPIES, THROUGH_THE_STORE
from tests.chaos.faults import COPY_FAULTS, LOSS_FAULTS
from tests.chaos.intruders import INTRUSIONS
from tests.chaos.rounds import play_round
from tests.support.servers import MissingServer, find_server

MIN_FAULTS = 200
GAP_S = 1.7


class Row(NamedTuple):
    label: str
    figure: str
    target: str = ""
    met: bool | None = None


def long(folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    """Half of the faults on each server. One half has a process a copy, the other all in the store."""
    halves = {"Redis, copies in processes": ("redis", PROCESS_COPIES)}
    halves["Valkey, through the store"] = ("valkey", THROUGH_THE_STORE)
    started, total = time.monotonic(), 0
    for n, (name, (server, settings)) in enumerate(halves.items()):
        (home := folder / server).mkdir()
        count, binary = (args.faults + n) // 2, find_server(server)
        played = play_round(home, args.seed + n, count, GAP_S, losses=True, settings=settings, binary=binary)
        verdict, evidence, faults = played.verdict, played.evidence, played.faults
        total += faults.total()
        for problem in played.problems:
            print(f"{name}: {problem}", file=sys.stderr)
        losses = ", ".join(
            f"{faults[fault]} {' '.join(fault)}" for fault in (*LOSS_FAULTS, *INTRUSIONS, *COPY_FAULTS[:2])
        )
        sound = not (verdict.disagreements or verdict.strangers)
        rows = [
            Row("faults", f"{faults.total()}, of them {losses}"),
            Row("segments accepted; trained on", f"{len(evidence.accepted):,}; {len(evidence.trained):,}"),
            Row("segments counted twice", str(len(verdict.twice)), "0", not verdict.twice),
            Row("segments missing with no excuse", str(len(verdict.vanished)), "0", not verdict.vanished),
            Row("steps that loss faults destroyed", f"{verdict.missing_steps:,}"),
            Row(
                "steps that the ledger counts as lost",
                f"{evidence.ledger['lost']:,}",
                f"at least the {verdict.traceable_steps:,} traceable; every other count exact",
                sound,
            ),
            Row("version numbers that fell", str(len(verdict.falls)), "0", not verdict.falls),
            Row("roles that crashed", str(len(played.crashes)), "0", not played.crashes),
            Row("copies and stray learners not refused", str(len(played.admitted)), "0", not played.admitted),
            Row(
                "versions during the faults; longest pause",
                f"{played.versions_in_storm:,}; {played.longest_pause_s:.1f} s",
                "more versions than faults",
                played.versions_in_storm > faults.total(),
            ),
        ]
        yield from (row._replace(label=f"long, {name}: {row.label}") for row in rows)
    minutes = (time.monotonic() - started) / 60
    yield Row("long: faults in all", f"{total} in {minutes:.1f} min", f">= {MIN_FAULTS}", total >= MIN_FAULTS)


def recoveries(folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    for case, seconds in recovery.measure(folder, args.kills, args.seed):
        figure = f"median {statistics.median(seconds):.2f} s, maximum {max(seconds):.2f} s of {len(seconds)}"
        yield Row(f"recovery: {case.label}", figure, f"< {case.target_s} s", max(seconds) < case.target_s)


def lunar(folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    for every_s in KILL_EVERY_S:
        (place := folder / f"every-{every_s}").mkdir()
        result, kills = train_under_fire(place, args.seed, args.minutes, every_s)
        steps, label = result["steps"], f"lunar, a kill every {every_s} s"
        mean = "none" if result["return_mean"] is None else round(result["return_mean"])
        yield Row(
            f"{label}: return",
            f"{mean} after {steps['consumed']:,} steps, {result['seconds']:.0f} s",
            f">= {TARGET_RETURN}",
            bool(result["reached"]),
        )
        yield Row(f"{label}: kills", ", ".join(f"{count} {role}" for role, count in kills.items()) or "none")
        yield Row(f"{label}: steps dropped; lost", f"{steps['dropped']:,}; {steps['lost']:,}")


PARTS = {"long": long, "recovery": recoveries, "lunar": lunar}


def benchmark(folder: Path, args: argparse.Namespace) -> bool:
    """Rows are printed as they come, so that a late failure keeps the earlier figures."""
    all_met = True
    print("| measurement | figure | target | met |\n| --- | --- | --- | --- |")
    for name in dict.fromkeys(args.names or PARTS):
        (folder / name).mkdir()
        for row in PARTS[name](folder / name, args):
            met = {None: "", True: "yes", False: "no"}[row.met]
            print(f"| {row.label} | {row.figure} | {row.target} | {met} |", flush=True)
            all_met &= row.met is not False
    print(f"\n- Seed: {args.seed}\n- Hardware: {machine.hardware()}")
    print("- mqrl: " + ", ".join(f"{name} {version}" for name, version in machine.mqrl_versions().items()))
    return all_met


def main() -> int:
    parser = parser_of("chaos", __doc__)
    add_names(parser, "part", PARTS)
    parser.add_argument("--faults", type=int, default=MIN_FAULTS, metavar="N", help="of long (default: 200)")
    parser.add_argument("--kills", type=int, default=5, metavar="N", help="of each recovery (default: 5)")
    parser.add_argument("--minutes", type=float, default=20, metavar="M", help="lunar's limit (default: 20)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the faults and the learning")
    args = parser.parse_args()
    if args.faults < 2 or args.kills < 1 or args.minutes <= 0 or args.seed < 0:
        parser.error("give at least 2 faults and 1 kill, minutes above 0 and a seed of 0 or more")
    folder = Path(tempfile.mkdtemp(prefix="mqrl-chaos-"))
    status = exit_status(lambda: 0 if benchmark(folder, args) else 1, MissingServer, RuntimeError)
    if status == 1:
        print(f"The logs are in {folder}.", file=sys.stderr)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
