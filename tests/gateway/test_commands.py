"""A run with an outside simulator, from the command line."""

import itertools
import os
import signal
import subprocess

import gymnasium as gym
import numpy as np
import pytest

import mqrl
from mqrl.gateway.client import Client, Finished
from tests.gateway.offline import closing, opening
from tests.gateway.simulator import CONFIG, SOURCE, build
from tests.support.servers import free_port
from tests.support.shell import CHECKOUT, PATIENCE_S, Shell, balances, has_learned_cartpole

# The example's own physics, from a given state under given actions.
PHYSICS = f"""
#define main simulate
#include "{SOURCE}"
#undef main
int main(int argc, char **argv) {{
    Cart cart = {{.x = 0.01, .speed = -0.02, .angle = 0.03, .spin = 0.04}};
    for (char *action = argv[argc - 1]; *action; action++) {{
        push(&cart, *action == '1');
        printf("%.17g %.17g %.17g %.17g ", cart.x, cart.speed, cart.angle, cart.spin);
        printf("%d\\n", cart.next == TERMINATED);
    }}
}}
"""

GUESS = """
[env]
observation = { kind = "discrete", n = 3 }
action = { kind = "discrete", n = 4, start = 5 }
masked = true
"""


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as shell:
        shell.env["MQRL_GATEWAY"] = f"tcp://127.0.0.1:{free_port()}"
        yield shell


def test_what_needs_a_python_environment_points_to_the_gateway(shell):
    assert "mqrl gateway" in shell.run("init", CONFIG).out
    refused = [shell.start(*words) for words in (["collector"], ["evaluator"], ["eval"])]
    exposed, check = shell.start("gateway", "--bind", "tcp://*:5555"), shell.start("check", "--json")
    assert all("no Python environment" in command.ends(2).err for command in refused)
    assert "mqrl keys" in exposed.ends(2).err
    found = {line["name"]: line["status"] for line in check.ends().json["checks"]}
    assert (found["environment"], found["gateway"], found["network"]) == ("ok", "ok", "ok")
    (shell.folder / "again.toml").write_text(shell.run("config").out)
    assert shell.run("config", "again.toml", "--json").json == shell.open()[1].config.table()


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [CHECKOUT / "examples/sticks.toml", "mpe2.simple_spread_v4:parallel_env"],
    ids=["self-play", "one policy"],
)
def test_a_run_of_several_agents_refuses_a_gateway(shell, target):
    shell.run("init", target)
    refused = shell.run("gateway", status=2).err
    assert (refused.count("takes no gateway"), "Traceback" in refused) == (1, False)


@pytest.mark.slow
def test_the_c_simulator_has_the_physics_of_cartpole(tmp_path):
    env, expected, terminated = gym.make("CartPole-v1").unwrapped, [], False
    env.reset()
    env.state, actions = np.array([0.01, -0.02, 0.03, 0.04]), ""
    while not terminated:
        actions += str(int(env.state[2] + env.state[3] > 0) if len(actions) < 60 else 1)
        terminated = env.step(int(actions[-1]))[2]
        expected.append([*env.state, terminated])
    (tmp_path / "physics.c").write_text(PHYSICS)
    lines = subprocess.check_output(
        [build(tmp_path, tmp_path / "physics.c"), actions], text=True
    ).splitlines()
    assert np.loadtxt(lines) == pytest.approx(np.array(expected), abs=1e-9)


@pytest.mark.slow
def test_the_c_simulator_alone_trains_to_475_through_an_early_gateway_kill(shell, tmp_path):
    program = build(tmp_path)
    [key] = shell.run("keys", "keys", "--json").json["clients"]
    train = shell.start("train", CONFIG, "--target-return", "475", "--json", MQRL_GATEWAY_KEYS="keys")
    train.says("The gateway listens")
    simulator = shell.spawn(program, "-k", key, shell.env["MQRL_GATEWAY"])
    train.until(lambda: shell.status()["updates"], "the first update")
    [gateway] = shell.workers("gateway")
    os.kill(gateway["pid"], signal.SIGKILL)
    assert shell.status()["return_mean"] < 200

    result = train.ends().json
    assert (result["reached"], balances(result), result["steps"]["quarantined"]) == (True, True, 0)
    assert "; 0 more were lost" not in simulator.ends().out
    assert has_learned_cartpole(mqrl.load("cartpole-sim", store=shell.folder / "runs"))


@pytest.mark.slow
def test_a_masked_replay_run_learns_from_a_client_which_hears_of_a_pause_and_a_stop(shell):
    (shell.folder / "guess.toml").write_text(GUESS)
    train, shown = shell.start("train", "guess.toml", "--algo", "dqn", "--json"), itertools.cycle(range(3))
    with Client(shell.env["MQRL_GATEWAY"], timeout_s=PATIENCE_S) as client:

        def guess(**options):
            """Whether each of 30 one-step episodes named what it was shown."""
            seen = [next(shown) for _ in range(30)]
            results = client.send([opening(obs, mask=[1, 1, 1, 0], **options) for obs in seen])
            assert {result["action"] for result in results} <= {5, 6, 7}
            right = [result["action"] - 5 == obs for obs, result in zip(seen, results, strict=True)]
            client.send([closing(r["episode"], 0, int(hit)) for r, hit in zip(results, right, strict=True)])
            return all(right)

        train.until(lambda: (guess(), guess(train=False))[1] and shell.status()["updates"], "learning")
        shell.run("pause")
        client.wait = False
        train.until(lambda: (guess(), shell.workers("gateway")[0]["state"])[1] == "paused", "the pause")
        assert not client.open(0).recorded
        client.wait = True
        stop = shell.start("stop", "--yes")
        with pytest.raises(Finished):
            [guess() for _ in range(1000)]  # a stop ends the pause first, so a few more may get through
    stop.ends()
    assert balances(train.ends().json)
