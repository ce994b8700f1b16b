"""Compares this checkout with another, in turns: W1 to W4, the first update, the probe and recovery.

    python -m benchmarks.two_checkouts OTHER [FIGURE...] [--rounds N]

OTHER needs a `.venv` of its own. Each figure is measured by that checkout's own benchmark code.
"""

import argparse
import statistics
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]

_PRELUDE = """
import statistics, subprocess, sys, tempfile, time
from pathlib import Path
from benchmarks import mqrl_runs, recovery

def init_s(target):
    with tempfile.TemporaryDirectory() as folder:
        started, mqrl = time.monotonic(), Path(sys.executable).with_name("mqrl")
        subprocess.run([mqrl, "init", target], cwd=folder, check=True, capture_output=True)
        return time.monotonic() - started

def recovery_s(seed):
    with tempfile.TemporaryDirectory() as folder:
        return statistics.mean(s for _, seconds in recovery.measure(Path(folder), 2, seed) for s in seconds)
"""
FIGURES = {
    "w1": ("steps/s", "mqrl_runs.w1(seed).steps_per_s"),
    "w2": ("s", "mqrl_runs.w2(seed).seconds"),
    "w3": ("s", "mqrl_runs.w3(seed).seconds"),
    "w4": ("steps/s", "mqrl_runs.w4(seed).steps_per_s"),
    "start": ("s", "mqrl_runs.first_update(seed).seconds"),
    "init": ("s", f"init_s({str(HERE / 'tests/support/awkward_envs.py:Cue')!r})"),
    "recovery": ("s", "recovery_s(seed)"),
}


def measure(checkout: Path, expression: str, seed: int) -> float:
    command = [str(checkout / ".venv/bin/python"), "-c", f"{_PRELUDE}\nseed = {seed}\nprint({expression})"]
    return float(subprocess.check_output(command, cwd=checkout, text=True).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("other", type=Path)
    parser.add_argument("figures", nargs="*", default=list(FIGURES), help=", ".join(FIGURES))
    parser.add_argument("--rounds", type=int, default=5)
    asked = parser.parse_args()
    for name in asked.figures:
        unit, expression = FIGURES[name]
        found: dict[Path, list[float]] = {HERE: [], asked.other.resolve(): []}
        for seed in range(1, asked.rounds + 1):
            for checkout in list(found)[:: 1 if seed % 2 else -1]:
                found[checkout].append(measure(checkout, expression, seed))
        ours, theirs = map(statistics.median, found.values())
        ranges = " against ".join(f"{min(own):.5g} to {max(own):.5g}" for own in found.values())
        print(
            f"{name}: {ours:.5g} against {theirs:.5g} {unit}, or {ours / theirs:.3f} ({ranges})", flush=True
        )


if __name__ == "__main__":
    main()
