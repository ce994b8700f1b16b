"""Environments whose copies differ in pace or in fate, by their `index`. Files in a folder steer them."""

import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

MADE_ON_IMPORT = np.random.default_rng()


def wait_for(file):
    while not file.exists():
        time.sleep(0.002)


class Clock(gym.Env):
    """Observes [its index, its steps in the episode], and pays the latter. Episodes are cut after 5 steps.

    Copy 0 meets its `fate` once, in its third step or second reset.
    """

    observation_space, action_space = gym.spaces.Box(0, 100, (2,)), gym.spaces.Discrete(2)

    def __init__(self, folder=".", fate=None, licences=100, index=0):
        if index >= licences:
            raise RuntimeError("no licence")
        self.folder, self.index, self.t = Path(folder), index, None
        self.fate = fate if fate == "always raises" or not (index or (self.folder / "met").exists()) else None

    def reset(self, *, seed=None, options=None):
        if self.t is not None and self.fate == "slow reset":
            self.meet_fate()
        self.t = 0
        return np.float32([self.index, 0]), {}

    def step(self, action):
        self.t += 1
        if self.t == 3 and self.fate not in (None, "slow reset"):
            self.meet_fate()
        return np.float32([self.index, self.t]), float(self.t), False, self.t == 5, {"t": self.t}

    def meet_fate(self):
        fate, self.fate = self.fate, None
        own = [
            subprocess.Popen(["sleep", "300"], start_new_session=new)
            for new in (False, True)
            if fate == "hangs"
        ]
        (self.folder / "met").write_text(" ".join(str(process.pid) for process in own))
        if "raises" in fate:
            raise RuntimeError("the solver diverged")
        if fate == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        wait_for(self.folder / "go")

    def close(self):
        (self.folder / f"closed-{self.index}-at-{self.t}").touch()


class Tortoise(Clock):
    """Episodes of one step. Copy 0 is slow and pays 0, and the others pay 1."""

    def step(self, action):
        time.sleep(0 if self.index else 0.005)
        return np.float32([self.index, 1]), float(self.index > 0), True, False, {}


class Draws(Clock):
    """Observes a draw from its module's generator, and one from NumPy's global one."""

    def reset(self, *, seed=None, options=None):
        return np.float32([MADE_ON_IMPORT.random(), np.random.random()]), {}  # noqa: NPY002


class Worker(Clock):
    """Each step takes some milliseconds: asleep, computing, or waiting for a program that computes."""

    def __init__(self, work):
        super().__init__()
        self.work, self.program = work, None
        if work == "delegates":
            script = "while read; do for ((i = 0; i < 2000; i++)); do :; done; echo; done"
            self.program = subprocess.Popen(["bash", "-c", script], stdin=-1, stdout=-1, bufsize=0)

    def step(self, action):
        until = time.process_time() + 0.002 * (self.work == "burns")
        while time.process_time() < until:
            pass
        time.sleep(0.01 * (self.work == "sleeps"))
        if self.program:
            self.program.stdin.write(b"\n")
            self.program.stdout.read(1)
        return super().step(action)

    def close(self):
        if self.program:
            self.program.communicate()
