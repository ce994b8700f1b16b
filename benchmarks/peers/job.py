"""What the peers' scripts share: their command line, their two meters, and their report.

A script runs in its peer's own virtual environment, and imports this file from beside itself.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

FIRST_EVALUATION_SEED = 2**30  # as in mqrl
W6_EPISODES, W6_EVERY_S = 10, 15.0  # likewise


class Job:
    """The meters end the process when they have their figure."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.seed: int = args.seed
        self.copies: int = args.copies
        self.env: str | None = args.env
        self._args, self._deadline = args, time.perf_counter() + args.seconds
        self._returns: deque[float] = deque(maxlen=W6_EPISODES if args.job == "w6" else 100)
        self._untimed_s, self._due = 0.0, time.perf_counter() + W6_EVERY_S
        self._warm_at: float | None = None
        self._start: tuple[int, float] | None = None
        # Libraries print, and standard output is for the report alone.
        self._output = os.dup(1)  # no file object, since Ray pickles the job with its callback
        os.dup2(2, 1)

    def trained(self, steps: int) -> None:
        """Call it after each update, with the steps trained on so far."""
        now = time.perf_counter()
        if self._warm_at is None:
            self._warm_at = now + self._args.warm_seconds if steps else None
        elif self._start is None:
            self._start = (steps, now) if now >= self._warm_at else None
        elif now >= self._start[1] + self._args.seconds:
            self.finish(steps=steps - self._start[0], seconds=now - self._start[1])

    def played(self, returns: Iterable[float], steps: int) -> None:
        """Call it with the returns of training episodes as they end."""
        for episode_return in returns:
            self._returns.append(float(episode_return))
            if len(self._returns) == self._returns.maxlen:
                self._judge(statistics.fmean(self._returns), steps)
        self._judge(float("-inf"), steps)

    def evaluate(self, envs: Any, act: Callable[[Any], Any], steps: int) -> None:
        """One episode in each of a vector of environments whose episodes all have the same length."""
        obs, mean, over = envs.reset(seed=FIRST_EVALUATION_SEED)[0], 0.0, False
        while not over:
            obs, reward, _, truncated, _ = envs.step(act(obs))
            mean, over = mean + float(reward.mean()), truncated.all()
        self._judge(mean, steps)

    def evaluate_if_due(self, act: Callable[[Any], Any], steps: int) -> None:
        """Plays W6's episodes with the clock stopped, since mqrl's evaluator runs beside its training."""
        if (start := time.perf_counter()) < self._due:
            return
        import gymnasium

        envs = gymnasium.make_vec(self.env, W6_EPISODES, disable_env_checker=True)
        obs, total, live = envs.reset(seed=FIRST_EVALUATION_SEED)[0], 0.0, True
        while live is True or live.any():
            obs, reward, terminated, truncated, _ = envs.step(act(obs))
            total, live = total + float((reward * live).sum()), live & ~(terminated | truncated)
        self._untimed_s += time.perf_counter() - start
        self._due = time.perf_counter() + W6_EVERY_S
        self._judge(total / W6_EPISODES, steps)

    def finish(self, **report: Any) -> NoReturn:
        os.write(self._output, json.dumps(report).encode())
        os._exit(0)  # which ends the whole process namespace

    def _judge(self, mean: float, steps: int) -> None:
        solved = mean >= self._args.target_return
        if solved or time.perf_counter() - self._untimed_s > self._deadline:
            self.finish(steps=steps, solved=solved, untimed_s=self._untimed_s)


def serve(jobs: Mapping[str, Callable[[Job], None]], packages: Sequence[str]) -> None:
    if os.getpid() != 1 or len(Path("/proc/net/route").read_text().splitlines()) > 1:
        sys.exit("A peer runs only in namespaces of its own, with no route out. Use benchmarks.speed.")
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=[*jobs, "versions"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--env")
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--warm-seconds", type=float, default=0.0)
    parser.add_argument("--seconds", type=float, default=0.0)
    parser.add_argument("--target-return", type=float)
    args = parser.parse_args()
    job = Job(args)
    if args.job == "versions":
        job.finish(**{name: metadata.version(name) for name in packages})
    jobs[args.job](job)
    sys.exit("Training ended before it had been measured.")
