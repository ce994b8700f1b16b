"""An environment with the faults that SIMULATOR_FAULTS names, so that collectors of one run can differ.

Its observation is its count of steps and a random number. An episode terminates after ten steps.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np


def note(event, **facts):
    with open(os.environ["SIMULATOR_NOTES"], "a") as file:  # noqa: PTH123
        file.write(json.dumps({"event": event, "pid": os.getpid(), **facts}) + "\n")


def block_in_c(seconds):
    ctypes.PyDLL(None).sleep(seconds)  # with the GIL held


class Simulator(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, index=0, gravity=1.0):
        self.faults = os.environ.get("SIMULATOR_FAULTS", "").split()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3 if "wider" in self.faults else 2,))
        self.steps = self.resets = 0
        self.leaked = []
        if "no_licence" in self.faults:
            raise RuntimeError("no licence \x1b[31mfound")
        if "prints" in self.faults:
            print("hello \x1b]0;title\x07\x9b2J")
        if "children" in self.faults:
            for options in ({}, {"start_new_session": True}, {"start_new_session": True, "env": {}}):
                note("child", child=subprocess.Popen(["/bin/sleep", "300"], **options).pid)
        note("made", index=index)
        self.step_s = 0.02 if "drowsy" in self.faults else 0.002
        # The faults of its steps are meant for collectors. So is its pace, which would sway `--algo auto`.
        if "mqrl.checks.probe" in sys.modules:
            self.faults, self.step_s = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        if self.resets == 3 and {"blocks", "blocks_in_c"} & set(self.faults):
            note("blocked")
            while True:
                (block_in_c if "blocks_in_c" in self.faults else time.sleep)(1000)
        if "leaks" in self.faults:
            self.leaked.append(b"x" * 2_000_000)
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        time.sleep(self.step_s)
        if self.steps == 137 and "raises" in self.faults:
            raise RuntimeError("the solver diverged")
        if self.steps == 137 and "dies" in self.faults:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.steps == 6 and "slow" in self.faults:
            block_in_c(7)
        if self.steps == 6 and "stalls" in self.faults:
            note("stalled")
            time.sleep(1000)
        if self.steps == 6 and "threads" in self.faults:
            self._note_threads()
        return self._observe(), 1.0, self.steps % 10 == 0, False, {}

    def close(self):
        if "never_closes" in self.faults:
            time.sleep(1000)
        note("closed", resets=self.resets, steps=self.steps)

    def _observe(self):
        obs = np.resize(np.float32([self.steps, self.np_random.random()]), self.observation_space.shape)
        return obs * np.nan if self.steps == 5 and "nan" in self.faults else obs

    def _note_threads(self):
        torch = sys.modules.get("torch")
        pools = [os.environ.get(f"{name}_NUM_THREADS") for name in ("OMP", "OPENBLAS", "MKL")]
        note("threads", pools=pools, torch=torch and torch.get_num_threads())
