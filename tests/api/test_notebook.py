"""mqrl in a real Jupyter kernel."""

import contextlib
import re

import pytest
from jupyter_client import KernelManager

from tests.support.shell import PATIENCE_S, balances

ENVIRONMENT = """
import gymnasium as gym, mqrl, numpy as np

class Coin(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, pay):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.pay == 7:
            breakpoint()
        return np.zeros(1, np.float32), action + 1 / self.pay, True, False, {}
"""


@pytest.fixture
def kernel(shell, monkeypatch):
    homes = dict.fromkeys(("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"), str(shell.folder))
    for name, value in (shell.env | homes).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(shell.folder)
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    with contextlib.ExitStack() as ending:
        ending.callback(manager.shutdown_kernel, now=True)
        (client := manager.blocking_client()).start_channels()
        ending.callback(client.stop_channels)
        client.wait_for_ready(PATIENCE_S)

        def run_cell(code, interrupt_at=None, typed=()):
            """Returns the cell's output, and then any exception's name and message."""
            shown, typed = [], list(typed)

            def on_output(message):
                nonlocal interrupt_at
                shown.append(message["content"].get("text", ""))
                if interrupt_at and re.search(interrupt_at, shown[-1]):
                    interrupt_at = manager.interrupt_kernel()

            hooks = {"output_hook": on_output, "stdin_hook": lambda _: client.input(typed.pop(0))}
            reply = client.execute_interactive(code, allow_stdin=True, timeout=PATIENCE_S, **hooks)["content"]
            return "".join(shown) + f"{reply.get('ename', '')}: {reply.get('evalue', '')}"

        yield run_cell


@pytest.mark.slow
def test_a_cell_shows_progress_an_interrupt_saves_and_a_breakpoint_stops(kernel, shell):
    kernel(ENVIRONMENT)
    assert "action + 1 / self.pay" in kernel("mqrl.train(lambda: Coin(0))")  # the cell's line, from a worker

    train = "mqrl.train(lambda: Coin(1), run='coin', collectors=1, settings={'eval.enabled': False})"
    shown = kernel(train, interrupt_at=r"return \d")
    assert "\r" in shown
    assert "\x1b" not in shown
    assert shown.endswith("KeyboardInterrupt: ")
    status = shell.status()
    assert f"Saved at update {status['updates']:,}," in shown
    assert status["state"] == "stopped"
    assert balances(status)
    assert kernel("print(mqrl.load('coin').version)").startswith(f"{status['version']}\n")

    shown = kernel("mqrl.train(lambda: Coin(7), steps=1, debug=True)", typed=["p self.pay * 111", "quit"])
    assert "777" in shown
