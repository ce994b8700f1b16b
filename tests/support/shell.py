"""Runs mqrl's commands as a user would, in a folder of their own, and knows every process that they start."""

import json
import os
import signal
import subprocess
import sys
import uuid
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import gymnasium as gym
import psutil

from mqrl.fleet.location import RunLocation
from mqrl.run.record import open_run
from mqrl.run.reports.status import read_status
from tests.support.fork_server import Forked
from tests.support.servers import wait_until

CHECKOUT = Path(__file__).resolve().parents[2]
SIMULATOR_FILE = Path(__file__).with_name("simulator.py")
SIMULATOR = f"{SIMULATOR_FILE}:Simulator"
MQRL = str(Path(sys.executable).with_name("mqrl"))
PATIENCE_S = 120


def settings(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


NO_EVALUATOR = settings("eval.enabled=false")
SMALL = settings("collector.count=1", "collector.envs=1", "collector.segment_steps=16", "algo.batch_steps=64")


class Command:
    def __init__(self, words, cwd, env, files, stderr=None, forked=False):
        words = [str(word) for word in words]
        self._out, self._err = files.with_suffix(".out"), files.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = Forked(words, cwd, env, self._out, self._err) if forked else subprocess.Popen(
                words, cwd=cwd, env=env, start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=out, stderr=stderr or err,
            )  # fmt: skip

    @property
    def out(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def json(self):
        return json.loads(self.out)

    def until(self, condition, what):
        """Waits for the condition, and fails at once if the command ends without it."""

        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"It ended before {what}:\n{self.out}{self.err}"
            return value

        return wait_until(met, PATIENCE_S, what)

    def says(self, text):
        self.until(lambda: text in self.err + self.out, f"saying {text!r}")

    def ends(self, status=0, timeout_s=PATIENCE_S):
        assert self.process.wait(timeout_s) == status, self.out + self.err
        return self

    def stop(self, number=signal.SIGTERM, status=0):
        """Signals its whole process group, as a terminal does."""
        os.killpg(self.process.pid, number)
        return self.ends(status)


class Shell:
    def __init__(self, root):
        self.folder = root / "home"
        self.folder.mkdir()
        self.env = {"SIMULATOR_NOTES": str(root / "notes"), "TEST_SHELL": uuid.uuid4().hex}
        self._root = root
        self._commands = []
        self._seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for command in self._commands:
            print(f"$ {' '.join(command.process.args)}\n{command.out[-3000:]}{command.err[-3000:]}")
            command.process.terminate()
        for command in self._commands:
            with suppress(subprocess.TimeoutExpired):
                command.process.wait(30)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def spawn(self, *words, cwd=None, stderr=None, forked=False, **env):
        files = self._root / f"command-{len(self._commands)}"
        env = os.environ | self.env | env
        self._commands.append(Command(words, cwd or self.folder, env, files, stderr, forked))
        return self._commands[-1]

    def start(self, *words, **options):
        return self.spawn(MQRL, *words, **options)

    def run(self, *words, status=0, **options):
        """Runs a command to its end: in a fork, unless it sets a variable that Python reads as it starts."""
        forked = not any(name.startswith("PYTHON") for name in self.env | options)
        return self.start(*words, forked=forked, **options).ends(status)

    def open(self, run=None):
        """The objects, record and broker of a run. In this process, since a command costs a second."""
        place = RunLocation.of(
            run, self.env.get("MQRL_REDIS"), self.env.get("MQRL_STORE", self.folder / "runs")
        )
        objects, record = open_run(place.store, place.run)
        return objects, record, place.live_broker(objects, record)

    def status(self, run=None):
        objects, record, broker = self.open(run)
        with closing(broker) if broker else nullcontext():
            return read_status(objects, record, broker)

    def workers(self, role):
        return [worker for worker in self.status()["workers"] if worker["role"] == role]

    def trains(self, command, updates=2):
        """Waits for so many more updates."""
        command.says("  network ")
        goal = self.status()["updates"] + updates
        command.until(lambda: self.status()["updates"] >= goal, "training")

    def notes(self, event):
        """What the simulators have written down."""
        file = Path(self.env["SIMULATOR_NOTES"])
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [note for note in map(json.loads, lines) if note["event"] == event]

    def processes(self):
        """The living ones. Descendants are remembered, since a server overwrites its environment."""
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                if process.environ().get("TEST_SHELL") == self.env["TEST_SHELL"]:
                    self._seen |= {process, *process.children(recursive=True)}
        return [process for process in self._seen if is_alive(process)]

    def falls_silent(self):
        wait_until(lambda: not self.processes(), 10, "the last process to end")


def is_alive(process):
    with suppress(psutil.Error):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def balances(status):
    produced, *fates = status["steps"].values()
    return produced == sum(fates) and min(fates) >= 0


def mean_cartpole_return(policy, episodes=10):
    env, total = gym.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        (obs, _), over = env.reset(seed=seed), False
        while not over:
            action, _ = policy.act(obs, deterministic=True)
            obs, reward, terminated, truncated, _ = env.step(action)
            total, over = total + reward, terminated or truncated
    return total / episodes


def has_learned_cartpole(policy):
    """Whether the likeliest actions last longer than those of untrained weights, which can reach 350."""
    return mean_cartpole_return(policy) > 400
