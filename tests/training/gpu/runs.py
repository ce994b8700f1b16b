"""A small run of each algorithm that takes gradient steps, with schedules and awkward spaces."""

from tests.support.games import ALPHAZERO, game_run
from tests.support.small_runs import multiagent_run, small_run

FALLING = {"kind": "cosine", "start": 1e-3, "steps": 400}
_SMALL = {"collector__envs": 4, "collector__segment_steps": 4, "algo__lr": FALLING}
_PASSES = {"algo__minibatches": 3, "algo__epochs": 2, "algo__entropy": {**FALLING, "start": 0.1}}
_SINGLE_AGENT = {
    "ppo": ("ppo", "nested", "nested", _PASSES),
    "ppo in one step": ("ppo", "unbounded", "two", {"algo__clip_rewards": 0.5}),
    "ppo with an lstm": ("ppo", "5x5x12", "nested", {**_PASSES, "network__memory": "lstm"}),
    "impala with a gru": ("impala", "unbounded", "nested", {**_PASSES, "network__memory": "gru"}),
    "dqn": ("dqn", "10x10x4", "two", {"algo__optimizer": "rmsprop"}),
    "rainbow": ("rainbow", "nested", "two", {}),
    "ddpg": ("ddpg", "unbounded", "nested", {"algo__optimizer": "sgd"}),
    "td3": ("td3", "unbounded", "one float", {"algo__bc_alpha": 2.5}),
    "sac": ("sac", "unbounded", "one float", {"algo__critic_lr": {**FALLING, "start": 3e-3}}),
}
NAMES = [*_SINGLE_AGENT, "maddpg", "alphazero"]


def make_run(name, **settings):
    if name == "maddpg":
        odd = {"algo__ensemble": 2, "algo__actor_every_minibatches": 2, "algo__minibatch_size": 16}
        return multiagent_run("Venture", name, {"continuous": False}, **_SMALL | odd | settings)
    if name == "alphazero":
        dotted = {key.replace("__", "."): value for key, value in settings.items()}
        return game_run(ALPHAZERO | {"algo.lr": FALLING} | dotted)
    algo, observation, action, own = _SINGLE_AGENT[name]
    spaces = {"observation": observation, "action": action, "length": 7}
    return small_run("Strict", algo, spaces, **_SMALL | own | settings)


def trainer_of(run):
    return getattr(run.trainer, "trainer", run.trainer)


def pixels(precision, observation="3x48x64", **settings):
    """With the `nature` CNN."""
    spaces = {"observation": observation, "action": "two"}
    return small_run("Strict", "ppo", spaces, learner__precision=precision, **_SMALL | settings)
