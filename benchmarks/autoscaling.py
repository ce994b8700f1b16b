"""Compares the autoscaler with fixed fleets, and draws the plots of docs/autoscaling.md."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, linear_regression

from matplotlib.figure import Figure

from benchmarks import machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.live import MQRL_COMMAND, assignments, environment, train_words
from benchmarks.processes import BenchmarkError, Tree, exit_status, running
from mqrl.errors import MqrlError
from mqrl.fleet.location import RunLocation
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status_and_summary
from mqrl.store import open_store

SLEEPY = f"{Path(__file__).with_name('sleepy.py')}:Sleepy"
FIXED = (1, 2, 4, 8, 16, 32)
FIXED_S, START_LIMIT_S = 10.0, 120.0  # measured once all have started
GROWTH_S, LAST_S, BAR = 90.0, 15.0, 0.8
LEARNER_BOUND_S, MOST_WHEN_BOUND = 60.0, 2

# With one copy each, the count of collectors is all that varies. `benchmarks.copies` measures the defaults.
NARROW = ("collector.envs=1", "autoscale.max=32", "eval.enabled=false")
# The same cheap collectors, so that only the learner's pace, and not a lack of cores, holds the fleet back.
BOUND = (*NARROW, "algo.batch_steps=128", "algo.epochs=100", "algo.minibatches=8")


@dataclass(frozen=True)
class Sample:
    at_s: float  # since the command was started
    steps: int  # produced, less those dropped
    asked: int
    working: int
    starving: float


def train(collectors: str, settings: Sequence[str], enough: Callable[[list[Sample]], bool]) -> list[Sample]:
    samples: list[Sample] = []
    arguments = [SLEEPY, "--algo", "ppo", "--collectors", collectors, *assignments(*settings)]
    with (
        train_words(arguments, 1) as (words, folder),
        running([*MQRL_COMMAND, *words], environment()) as tree,
    ):

        def has_enough() -> bool:
            with contextlib.suppress(MqrlError):  # the run is not recorded yet
                samples.append(_sample(folder, tree))
            return bool(samples) and enough(samples)

        tree.wait_for(has_enough, "enough training", START_LIMIT_S + FIXED_S, poll_s=0.5)
    return samples


def _sample(folder: Path, tree: Tree) -> Sample:
    place = RunLocation(open_store(folder.parent), folder.name, None)
    objects, record = open_run(place.store, place.run)
    if (broker := place.live_broker(objects, record)) is None:
        raise MqrlError("It has no server yet.")
    with contextlib.closing(broker):
        status, summary = read_status_and_summary(objects, record, broker)
    return Sample(
        tree.seconds,
        status["steps"]["produced"] - status["steps"]["dropped"],
        status["scale"]["collectors"] if status["scale"] else 0,
        sum(worker["role"] == "collector" and worker["state"] != "starting" for worker in status["workers"]),
        summary.get("waiting", 0.0),
    )


def steps_per_s(samples: Sequence[Sample], until_s: float, span_s: float) -> float:
    within = [sample for sample in samples if until_s - span_s <= sample.at_s <= until_s]
    if len(within) < 2:
        return 0.0
    return linear_regression([s.at_s for s in within], [s.steps for s in within]).slope


def fixed_fleet(count: int, settings: Sequence[str]) -> float:
    def enough(samples: list[Sample]) -> bool:
        return any(s.working == count and s.at_s <= samples[-1].at_s - FIXED_S - 2 for s in samples)

    samples = train(str(count), settings, enough)
    return steps_per_s(samples, samples[-1].at_s, FIXED_S)


def growth(settings: Sequence[str], file: Path | None) -> bool:
    fixed = {}
    for count in FIXED:
        fixed[count] = fixed_fleet(count, settings)
        print(f"{count} fixed: {fixed[count]:,.0f} steps/s", flush=True)
    samples = train("auto", settings, lambda samples: samples[-1].at_s >= GROWTH_S)
    best, reached = max(fixed.values()), steps_per_s(samples, GROWTH_S, LAST_S)
    first = next(
        (f"{s.at_s:.0f} s" for s in samples if steps_per_s(samples, s.at_s, 5) >= BAR * best), "never"
    )
    print(
        f"auto: {reached:,.0f} steps/s in the last {LAST_S:.0f} of {GROWTH_S:.0f} s, {reached / best:.0%} of "
        f"the best fixed fleet; first at {BAR:.0%}: {first}; counts {_counts(samples)}"
    )
    if file:
        plot(samples, "A simulator that sleeps 4 ms a step", fixed, file)
    return reached >= BAR * best


def learner_bound(settings: Sequence[str], file: Path | None) -> bool:
    samples = train("auto", settings, lambda samples: samples[-1].at_s >= LEARNER_BOUND_S)
    busy = 1 - fmean(s.starving for s in samples if s.at_s > LEARNER_BOUND_S / 2)
    print(f"auto: counts {_counts(samples)}; the learner was busy {busy:.0%} of the second half")
    if file:
        plot(samples, "The same simulator, and a slow learner", {}, file)
    return max(max(s.asked, s.working) for s in samples) <= MOST_WHEN_BOUND


def _counts(samples: Sequence[Sample]) -> str:
    changes = [b for a, b in zip([None, *samples], samples, strict=False) if not a or a.asked != b.asked]
    return ", ".join(f"{sample.asked} at {sample.at_s:.0f} s" for sample in changes if sample.asked)


def plot(samples: Sequence[Sample], title: str, fixed: dict[int, float], file: Path) -> None:
    figure = Figure(figsize=(6.4, 4.8), dpi=90, layout="constrained")
    fleet, speed, hunger = figure.subplots(3, sharex=True, height_ratios=(2, 3, 1.5))
    times = [sample.at_s for sample in samples]
    fleet.step(times, [s.asked for s in samples], where="post", color="C1", label="asked for")
    fleet.step(times, [s.working for s in samples], where="post", color="C0", ls="--", label="at work")
    fleet.set(title=title, ylabel="collectors", ylim=(0, 1.15 * max(3, *(s.asked for s in samples))))
    fleet.yaxis.get_major_locator().set_params(integer=True)
    fleet.legend(frameon=False, loc="lower right" if fixed else "upper right", ncols=2)
    speed.plot(times, [steps_per_s(samples, at_s, 5) for at_s in times])
    if fixed:
        best = max(fixed.values())
        speed.axhspan(BAR * best, best, color="0.9", label="within a fifth of the best fixed fleet")
        speed.legend(frameon=False, loc="lower right")
    speed.set(ylabel="steps/s", ylim=(0, 1.1 * speed.get_ylim()[1]))
    hunger.plot(times, [100 * sample.starving for sample in samples])
    hunger.set(
        xlabel="seconds since the command", ylabel="learner\nstarves, %", ylim=(-5, 105), xlim=(-1, None)
    )
    figure.savefig(file)


CASES = {"narrow": (growth, NARROW), "learner-bound": (learner_bound, BOUND)}


def benchmark(args: argparse.Namespace) -> int:
    print(machine.hardware(), flush=True)
    met = []
    for name in args.names or CASES:
        print(f"{name}:", flush=True)
        case, settings = CASES[name]
        met.append(case([*settings, *args.set], args.plots and args.plots / f"autoscaling-{name}.png"))
    if not all(met):
        raise BenchmarkError("A target was missed.")
    return 0


def main() -> int:
    parser = parser_of("autoscaling", __doc__)
    add_names(parser, "case", CASES)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--plots", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    return exit_status(lambda: benchmark(args))


if __name__ == "__main__":
    sys.exit(main())
