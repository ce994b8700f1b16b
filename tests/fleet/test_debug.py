"""`--debug`, which runs the user's code in the calling thread."""

import os
import signal
import threading
import traceback

import gymnasium as gym
import numpy as np
import pytest

import mqrl
from mqrl.api.training import init_run
from mqrl.fleet.location import RunLocation
from mqrl.run.record import open_run
from mqrl.store import open_store
from tests.support.shell import MQRL, balances

SMALL = {"algo.batch_steps": 64}
AFTER_THE_PROBE = 300  # steps

CODE = """
import gymnasium as gym, mqrl, numpy as np, torch

class Coin(gym.Env):
    observation_space, action_space, steps = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if self.steps == 1:
            where = "step"
            breakpoint()
        return np.zeros(1, np.float32), float(action), True, False, {}

class Mine(torch.nn.Module):
    stopped = False

    def __init__(self, shapes, settings):
        super().__init__()

    def forward(self, obs):
        if len(obs["obs"]) == 1 and not Mine.stopped:
            where = Mine.stopped = "encoder"
            breakpoint()
        return obs["obs"]

class Plain(mqrl.Trainer):
    Settings = mqrl.AlgoSettings

    def learn(self, batch):
        where = f"learn{batch.reward.shape[0]}"
        breakpoint()
        return {}
"""


class Watched(gym.Env):
    """Notes who steps it, and does what a test asks at one step."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    stepped_by, living, most, at_a_step = set(), 0, 0, None

    def __init__(self):
        self.steps, Watched.living = 0, Watched.living + 1
        Watched.most = max(Watched.most, Watched.living)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.stepped_by.add(threading.current_thread())
        if self.steps == AFTER_THE_PROBE and Watched.at_a_step:
            Watched.at_a_step()
        return np.zeros(1, np.float32), float(action), True, False, {}

    def close(self):
        Watched.living -= 1


@pytest.fixture
def debug(tmp_path, monkeypatch):
    def train(at_a_step=None, settings=None, **options):
        for name, value in {"stepped_by": set(), "most": 0, "at_a_step": at_a_step}.items():
            monkeypatch.setattr(Watched, name, value)
        settings = SMALL | (settings or {})
        return mqrl.train(Watched, run="run", store=tmp_path, debug=True, settings=settings, **options)

    return train


def test_one_copy_trains_on_this_thread_with_no_time_out_and_the_record_stays_usual(debug, tmp_path):
    calls = []

    def enough(status):
        calls.append(threading.current_thread())
        return np.bool_(status["steps"]["consumed"] < 2 * AFTER_THE_PROBE)

    hasty = {"collector.step_timeout_s": 0.01, "collector.recycle_episodes": 1}
    result = debug(lambda: threading.Event().wait(0.1), hasty, callback=enough)
    assert ({*calls, *Watched.stepped_by}, Watched.most, Watched.living) == ({threading.main_thread()}, 1, 0)
    assert (result.status["state"], result.return_mean > 0.5) == ("finished", True)
    assert balances(result.status)

    record = open_run(open_store(tmp_path), "run")[1]
    collector = record.config.collector
    assert (collector.vector, collector.envs, collector.count) == ("auto", 16, None)
    assert record.spec.probed["debug"]
    overrides = {"collector.step_timeout_s": 300, "stop.steps": 10**6}
    record = init_run(RunLocation.of("run", None, tmp_path), record.config.env.target, overrides)[1]
    assert "debug" not in record.spec.probed


def test_an_error_comes_out_as_itself_and_a_signal_as_ever_each_after_a_save(debug, tmp_path):
    with pytest.raises(ZeroDivisionError) as raised:
        debug(lambda: 1 / 0)
    assert [frame.name for frame in traceback.extract_tb(raised.tb)][-2:] == ["step", "<lambda>"]
    status = mqrl.attach(store=tmp_path).status()
    assert (status["state"], status["steps"]["produced"]) == ("stopped", AFTER_THE_PROBE - 1)

    with pytest.raises(KeyboardInterrupt):
        debug(lambda: os.kill(os.getpid(), signal.SIGINT))
    assert mqrl.attach(store=tmp_path).status()["steps"]["produced"] == 2 * AFTER_THE_PROBE - 1


@pytest.mark.slow
def test_breakpoints_stop_in_the_environment_the_encoder_and_learn(shell):
    (shell.folder / "mine.py").write_text(CODE)
    (shell.folder / "typed").write_text("p where.upper()\nc\n" * 3 + "p where.upper()\nquit\n")
    command = f"{MQRL} train mine.py:Coin --debug --algo mine.py:Plain --set network.encoder=mine.py:Mine"
    train = shell.spawn("sh", "-c", f"{command} <typed").ends(1)
    assert [word[:4] for word in train.out.split("'")[1::2]] == ["STEP", "ENCO", "STEP", "LEAR"]
    assert train.err.endswith("error: Stopped from the debugger.\n")
    assert "a step takes" not in train.err
    assert shell.processes() == []
