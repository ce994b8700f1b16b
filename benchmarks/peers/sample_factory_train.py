"""Trains Sample Factory on one workload."""

import os
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from job import Job, serve
from sample_factory.algo.runners.runner import Runner
from sample_factory.algo.utils.misc import EPISODIC, LEARNER_ENV_STEPS
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

EVERY_JOB = {
    "device": "cpu",
    "use_rnn": False,
    "batched_sampling": True,
    "rollout": 32,
    "num_epochs": 1,
    "decorrelate_envs_on_one_worker": False,
    "summaries_use_frameskip": False,
    "default_niceness": os.nice(0),  # its workers die if they may not take the priority that follows from it
}
# Two networks, as the other libraries have.
MLP = {"encoder_mlp_layers": [64, 64], "nonlinearity": "tanh", "actor_critic_share_weights": False}
NATURE_CNN = {"encoder_conv_architecture": "convnet_atari", "nonlinearity": "relu", "obs_scale": 255}
IN_ONE_PROCESS = {"serial_mode": True, "async_rl": False, "num_workers": 1, "worker_num_splits": 1}

# Each split of each worker has one `Many`, of `copies` environments. These were chosen on two cores.
# Two splits a worker, of 128 to 512 environments, took about a fifth more CPU time a step. One worker, or one
# process, leaves a core idle. One split of 256 was slower, and one of 1,024 no cheaper. The other libraries
# do not normalise either.
W1 = {
    **MLP,
    "num_workers": 2,
    "worker_num_splits": 1,
    "copies": 512,
    "batch_size": 2048,
    "normalize_input": False,
    "normalize_returns": False,
}
# A rate of 5e-3, two epochs, half the environments, and inputs that are not normalised each took longer.
W2 = {
    **MLP,
    **IN_ONE_PROCESS,
    "copies": 32,
    "batch_size": 1024,
    "num_epochs": 4,
    "learning_rate": 2e-3,
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "ppo_clip_ratio": 0.2,
    "exploration_loss_coeff": 0,
    "value_bootstrap": True,
}
# Only in one process does its learner take every core. With two workers, or on one thread, it was slower.
W4 = {
    **NATURE_CNN,
    **IN_ONE_PROCESS,
    "copies": 64,
    "batch_size": 256,
    "num_batches_per_epoch": 8,
    "normalize_input": False,
}
# Its published settings have 64 environments in 8 workers. These are as many, in a worker for each core.
W6 = {"num_workers": 2, "worker_num_splits": 1, "copies": 32, "rollout": 64, "num_epochs": 2}


class Many(gymnasium.Env):
    """Many environments as the agents of one, which Sample Factory steps far faster than one by one."""

    is_multiagent = True

    def __init__(self, name: str, cfg: Any, env_config: Any, render_mode: str | None = None) -> None:
        self.num_agents = cfg.copies
        self.first_seed = (cfg.seed * 1000 + (env_config.env_id if env_config else 0)) * cfg.copies
        self.build(cfg)

    def build(self, cfg: Any) -> None:
        raise NotImplementedError


class PythonCopies(Many):
    def build(self, cfg: Any) -> None:
        self.envs = [gymnasium.make(cfg.task, disable_env_checker=True) for _ in range(cfg.copies)]
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return np.array([env.reset(seed=self.first_seed + n)[0] for n, env in enumerate(self.envs)]), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        each = actions.tolist() if actions.ndim == 1 else actions
        results = [env.step(action) for env, action in zip(self.envs, each, strict=True)]
        obs, reward, terminated, truncated = map(np.array, list(zip(*results, strict=True))[:4])
        for n in np.flatnonzero(terminated | truncated):
            obs[n] = self.envs[n].reset()[0]
        return obs, reward.astype(np.float32), terminated, truncated, {}


class Pongs(Many):
    """ale-py's C++ vector environment, set up as ALE/Pong-v5. Its Python wrapper needs a newer Gymnasium."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)

    def build(self, cfg: Any) -> None:
        from ale_py import roms
        from ale_py._ale_py import ALEVectorInterface

        self.native = ALEVectorInterface(
            rom_path=roms.get_rom_path("pong"),
            num_envs=cfg.copies,
            frame_skip=4,
            stack_num=4,
            img_height=84,
            img_width=84,
            grayscale=True,
            maxpool=True,
            repeat_action_probability=0.25,
            autoreset_mode="SameStep",
        )
        self.action_space = gymnasium.spaces.Discrete(len(self.native.get_action_set()))

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        copies = np.arange(self.num_agents)
        return self.native.reset(copies, self.first_seed + copies)[0], {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        self.native.send(actions, np.ones(self.num_agents, np.float32))
        obs, reward, terminated, truncated, _ = self.native.recv()
        return obs, reward.astype(np.float32), terminated, truncated, {}


def make(job: Job, env: type[Many], settings: dict[str, Any]) -> Runner:
    register_env(env.__name__, env)
    argv = [f"--env={env.__name__}", f"--seed={job.seed}", f"--train_dir={Path.home()}"]
    argv.append(f"--num_envs_per_worker={settings['worker_num_splits']}")
    for name, value in (EVERY_JOB | settings).items():
        argv += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    parser, _ = parse_sf_args(argv)
    parser.add_argument("--copies", type=int)
    parser.add_argument("--task", default=job.env or "CartPole-v1")
    if job.env:
        from sf_examples.mujoco.mujoco_params import mujoco_override_defaults

        mujoco_override_defaults(job.env, parser)
    return make_runner(parse_full_cfg(parser, argv))[1]


def train(runner: Runner, key: str, listen: Any) -> None:
    runner.policy_msg_handlers[key].append(lambda runner, message, policy: listen(message[key]))
    if runner.init() == 0:
        runner.run()


def w1(job: Job) -> None:
    train(make(job, PythonCopies, W1), LEARNER_ENV_STEPS, job.trained)


def w2(job: Job) -> None:
    torch.set_num_threads(1)
    runner = make(job, PythonCopies, W2)
    train(runner, EPISODIC, lambda ended: job.played(ended["reward"], runner.env_steps.get(0, 0)))


def w4(job: Job) -> None:
    train(make(job, Pongs, W4), LEARNER_ENV_STEPS, job.trained)


def w6(job: Job) -> None:
    runner = make(job, PythonCopies, W6)
    train(runner, EPISODIC, lambda ended: job.played(ended["reward"], runner.env_steps.get(0, 0)))


if __name__ == "__main__":
    serve(
        {"w1": w1, "w2": w2, "w4": w4, "w6": w6}, ("sample-factory", "torch", "numpy", "gymnasium", "ale-py")
    )
