"""Trains on recorded segments, beside a plain eager PyTorch loop. It needs no environment and no Redis."""

import contextlib
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import learner_segments, machine
from benchmarks.arguments import add_names, parser_of
from benchmarks.learner_plain import PlainPpo, PlainSac
from benchmarks.markdown import grid
from mqrl.config.settings import Config
from mqrl.errors import MqrlError
from mqrl.learner.loop import threads
from mqrl.run.actors import make_trainer
from mqrl.run.record import Record
from mqrl.training.gpu.device import choose_device, explaining_memory
from mqrl.wire.tensors import Tensors

PLAIN = {"sac": PlainSac, "w4": PlainPpo}
LABELS = {"sac": "SAC, 256x256", "w4": "W4's network"}
WARM_UP_UPDATES = 5  # enough to compile and capture
H100_SAC_RATIO, H100_W4_SAMPLES_PER_S, H100_W4_BUSY = 3.0, 100_000, 0.9


class Feeder:
    """Makes updates as the learner's loop does, with the weights brought to the host after each."""

    def __init__(self, trainer: Any, config: Config, segments: list[Tensors], device: torch.device) -> None:
        self.trainer, self.updates, self._segments, self._device = trainer, 0, segments, device
        self._count = max(config.batch_size // segments[0]["valid"].size, 1)
        self._steps = self._count * segments[0]["valid"].size
        self._samples = self._steps * (config.replay.samples_per_step if config.replay else 1)
        self._copying = None

    def update(self) -> None:
        first = self.updates * self._count
        batch = [self._segments[n % len(self._segments)] for n in range(first, first + self._count)]
        self.trainer.update(batch, self.updates, self.updates * self._steps)
        self.updates += 1
        if self._copying:
            self._copying()
        self._copying = hasattr(self.trainer, "weights_later") and self.trainer.weights_later()
        if not self._copying:
            self.trainer.weights()

    def samples_per_s(self, seconds: float) -> float:
        before, started = self.updates, self._when_idle()
        while self.updates == before or time.perf_counter() < started + seconds:
            self.update()
        return (self.updates - before) * self._samples / (self._when_idle() - started)

    def _when_idle(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


@contextlib.contextmanager
def watching(device: torch.device, shares: list[float]) -> Iterator[None]:
    """Adds the driver's samples of the share of time in which a kernel ran."""
    if device.type != "cuda" or not shutil.which("nvidia-smi"):
        yield
        return
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=250"]
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    with subprocess.Popen(["nvidia-smi", gpu, *query], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield
        finally:
            process.terminate()
        # The driver looks up to a second back, so its first samples are of what came before.
        shares += [int(line) / 100 for line in process.stdout if line.strip().isdecimal()][4:]


def measure(name: str, settings: dict[str, Any], seconds: float, rounds: int) -> dict[str, float | None]:
    config, (spec, segments) = learner_segments.configure(name, settings), learner_segments.load(name)
    device = choose_device(config.learner.device)
    torch.set_num_threads(threads(Record.first(config, spec)))
    rates, shares = {"mqrl": [], "plain": []}, {"mqrl": [], "plain": []}
    with explaining_memory(config):
        trainers = {
            "mqrl": make_trainer(Record.first(config, spec)),
            "plain": PLAIN[name](config, spec, device),
        }
        feeders = {side: Feeder(trainer, config, segments, device) for side, trainer in trainers.items()}
        for feeder in feeders.values():
            for _ in range(WARM_UP_UPDATES if device.type == "cuda" or config.learner.compile else 1):
                feeder.update()
        for _ in range(rounds):
            for side, feeder in feeders.items():
                with watching(device, shares[side]):
                    rates[side].append(feeder.samples_per_s(seconds))
    found = {side: statistics.median(own) for side, own in rates.items()}
    busy = statistics.mean(shares["mqrl"]) if shares["mqrl"] else None
    return {**found, "ratio": found["mqrl"] / found["plain"], "busy": busy}


def target(name: str, found: dict[str, Any]) -> tuple[str, bool]:
    """On an H100, and whether these figures meet it."""
    if name == "sac":
        return f"a ratio of {H100_SAC_RATIO:g}", found["ratio"] >= H100_SAC_RATIO
    met = found["mqrl"] >= H100_W4_SAMPLES_PER_S and (found["busy"] or 0) >= H100_W4_BUSY
    return f"{H100_W4_SAMPLES_PER_S:,} samples/s, {H100_W4_BUSY:.0%} busy", met


def main(words: list[str] | None = None) -> int:
    parser = parser_of("learner", __doc__)
    add_names(parser, "workload", PLAIN)
    parser.add_argument("--seconds", type=float, default=7.0, help="of each side in a round (default: 7)")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved (default: 3)")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto", help="learner.device")
    parser.add_argument(
        "--compile", choices=["auto", "true", "false"], default="auto", help="learner.compile"
    )
    options = parser.parse_args(words)
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    settings = {"learner.device": options.device, "learner.compile": options.compile}
    try:
        on_gpu = choose_device(options.device).type == "cuda"
        names = options.names or list(PLAIN)
        results = {name: measure(name, settings, options.seconds, options.rounds) for name in names}
    except MqrlError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    gpu, rows = torch.cuda.get_device_name() if on_gpu else "no GPU", []
    for name, found in results.items():
        goal, met = target(name, found)
        verdict = "unmeasured" if "H100" not in gpu else "met" if met else "missed"
        busy = "" if found["busy"] is None else f"{found['busy']:.0%}"
        figures = [f"{found['mqrl']:,.0f}", f"{found['plain']:,.0f}", f"{found['ratio']:.2f}", busy]
        rows.append([LABELS[name], *figures, f"{goal}: {verdict}"])
    print(grid(["workload", "mqrl, samples/s", "plain loop", "ratio", "GPU busy", "target on an H100"], rows))
    print(f"\nMedians of {options.rounds} rounds. {machine.hardware()}, torch {torch.__version__}, {gpu}.")
    return int(any(row[-1].endswith("missed") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
