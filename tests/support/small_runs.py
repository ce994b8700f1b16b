"""Small runs in this process, on the tests' own environments, and what tests ask of their segments."""

import numpy as np

from mqrl.run.configure import load_config
from mqrl.wire.multiagent import by_part
from tests.support.in_process import InProcessRun, first_record

DISCRETE = ("ppo", "impala", "a3c", "ars", "dqn", "rainbow")
CONTINUOUS = ("ddpg", "td3", "sac")
SEPARATE = {"all": {"agents": "*", "separate": True}}

# Spelt out, so that tuning a default changes no test.
_SETTINGS = {
    "learner": {"device": "cpu", "precision": "float32"},
    "collector": {"envs": 8, "segment_steps": 16},
    "network": {
        "hidden": [16],
        "activation": "tanh",
        "memory_size": 16,
        "log_std": -0.5,
        "layer_norm": False,
    },
}
_ON_POLICY = {
    "gamma": 0.9, "lr": 0.01, "epochs": 1, "minibatches": 1, "gae_lambda": 0.95, "entropy": 0.0,
    "value_weight": 0.5, "max_grad_norm": 0.5, "scale_rewards": True, "absorb_shifts": True,
}  # fmt: skip
_REPLAY = {
    "gamma": 0.9, "lr": 0.01, "optimizer": "adam", "max_grad_norm": 10, "replay_steps": 4000,
    "warmup_steps": 0, "minibatch_size": 32, "samples_per_step": 2, "n_steps": 3, "prioritized": True,
    "priority_exponent": 0.6, "importance_exponent": 0.5, "target_tau": 0.5,
    "target_every_minibatches": 2, "loss": "mse",
    "reward_scale": 1,
}  # fmt: skip
_Q = {**_REPLAY, "double": True, "dueling": True, "epsilon": 0.4, "epsilon_ladder": 7, "hold_steps": 1}
_CRITICS = {**_REPLAY, "critic_lr": 0.01, "critics": 2, "prioritized": False}
_DDPG = {**_CRITICS, "noise": "normal", "noise_scale": 0.3}
_SAC = {
    "temperature": 0.01, "entropy_per_dimension": -1, "atoms": 21, "newest_of": 2,
    "actor_every_minibatches": 2, "simultaneous": True, "hold_steps": 4, "temperature_lr_ratio": 2,
}  # fmt: skip
_ALGOS = {
    "dqn": {**_Q, "noisy": False, "atoms": 1},
    "rainbow": {**_Q, "noisy": True, "atoms": 21, "loss": "huber", "value_range": [0, 20]},
    "ddpg": {**_DDPG, "critics": 1, "prioritized": True, "target_noise": 0, "actor_every_minibatches": 1},
    "td3": {**_DDPG, "target_noise": 0.2, "actor_every_minibatches": 2},
    "sac": {**_CRITICS, **_SAC},
    "a3c": {key: value for key, value in _ON_POLICY.items() if key not in ("epochs", "minibatches")},
    "ars": {"gamma": 1, "lr": 0.05, "optimizer": "sgd", "directions": 8, "top_share": 0.5, "deviation": 0.1},
}
_ALGOS["maddpg"] = {**_ALGOS["td3"], "n_steps": 1, "critics": 1, "actor_every_minibatches": 1}


def fitting_action(algo):
    """Returns the name in `known_answers.SPACES` of an action space that the algorithm accepts."""
    return "two" if algo in ("dqn", "rainbow") else "one float"


def small_config(target, algo="ppo", kwargs=None, **settings):
    """`algo__lr=1` stands for algo.lr."""
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    table = {**_ALGOS.get(algo, _ON_POLICY), "name": algo}
    return load_config(target, {**_SETTINGS, "algo": table, "env.kwargs": kwargs or {}, **overrides})


def small_run(env, *arguments, **settings):
    """`env` is a name in `known_answers`, or any target."""
    target = f"tests.support.known_answers:{env}" if env.isidentifier() else env
    return InProcessRun(small_config(target, *arguments, **settings))


def multiagent_config(env, *arguments, **settings):
    """`env` is a name in `multiagent_envs`."""
    return small_config(f"tests.support.multiagent_envs:{env}", *arguments, **settings)


def multiagent_record(*arguments, **settings):
    return first_record(multiagent_config(*arguments, **settings))


def multiagent_run(*arguments, **settings):
    return InProcessRun(multiagent_config(*arguments, **settings))


def run_with_defaults(env, algo="ppo", settings=None, **kwargs):
    """Leaves every setting to mqrl. `env` is a name in `awkward_envs`, or any target."""
    target = f"tests.support.awkward_envs:{env}" if env.isidentifier() else env
    given = {"algo.name": algo, "env.kwargs": kwargs, "learner.device": "cpu", **(settings or {})}
    return InProcessRun(load_config(target, given))


def moves_of(segments, part="0", column=0, leaf=0):
    """(time seen, reward, time to bootstrap from) of one column's moves. The last is None if it ended."""
    moves = []
    for own in filter(None, (by_part(segment).get(part) for segment in segments)):
        after = own[f"obs.{leaf}"][1:, :, 0].copy()
        after[own["truncated"]] = own[f"final.{leaf}"][:, 0]
        for t in np.flatnonzero(own["valid"][:, column]):
            then = None if own["terminated"][t, column] else after[t, column]
            moves.append((own[f"obs.{leaf}"][t, column, 0], own["reward"][t, column], then))
    return moves


def steps_of(segments, name):
    """One array's valid steps, in the order in which a replay keeps them."""
    return np.concatenate([s[name][: len(s["valid"])][s["valid"]] for s in segments])


def assert_learner_agrees(run, *segments):
    """With equal weights, the learner finds the log-probabilities that the collectors recorded."""
    batch, seen = run.evaluate(*segments)
    np.testing.assert_allclose(seen.logp[batch.valid], batch.logp[batch.valid], atol=2e-4)


def assert_same_tensors(ours, theirs, atol=0.0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=atol, equal_nan=False, err_msg=name)
