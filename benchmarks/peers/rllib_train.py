"""Trains RLlib on one workload."""

import os

import gymnasium
import numpy as np
import ray
import torch
from job import EVALUATE_EVERY_STEPS, Job, serve
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

MLP = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)


def build(job: Job, config: AlgorithmConfig, threads: int = 1) -> Algorithm:
    torch.set_num_threads(threads)
    if config.num_env_runners or config.num_learners:
        ray.init(num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False, _node_ip_address="127.0.0.1")
    return config.debugging(seed=job.seed).build_algo()


def steps_sampled(result: dict) -> int:
    return int(result.get("env_runners", {}).get("num_env_steps_sampled_lifetime", 0))


def w1(job: Job) -> None:
    config = (
        IMPALAConfig()
        .environment("CartPole-v1", env_config={"disable_env_checker": True})
        .env_runners(
            num_env_runners=1,
            num_envs_per_env_runner=256,
            rollout_fragment_length=32,
            gym_env_vectorize_mode="sync",
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=256 * 32, minibatch_size=2048, num_epochs=1)
        .rl_module(model_config=MLP)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1)
    )
    algorithm = build(job, config)
    while True:
        result = algorithm.train()
        # Its count of env steps trained on takes the whole batch once for each minibatch, and its count of
        # module steps includes those that fill up the last minibatch.
        learned = result.get("learners", {}).get("__all_modules__", {})
        job.trained(min(steps_sampled(result), int(learned.get("num_module_steps_trained_lifetime", 0))))


def w2(job: Job) -> None:
    steps = 0

    def on_episode_end(episode, **_) -> None:
        job.played([episode.get_return()], steps)

    config = (
        PPOConfig()
        .environment("CartPole-v1", env_config={"disable_env_checker": True})
        .env_runners(num_env_runners=0, num_envs_per_env_runner=32, gym_env_vectorize_mode="sync")
        .training(
            train_batch_size_per_learner=1024,
            minibatch_size=None,
            num_epochs=4,
            lr=2e-3,
            gamma=0.98,
            lambda_=0.8,
            clip_param=0.2,
            vf_clip_param=1e4,
            use_kl_loss=False,
        )
        .rl_module(model_config=MLP)
        .callbacks(on_episode_end=on_episode_end)
    )
    algorithm = build(job, config)
    while True:
        steps = steps_sampled(algorithm.train())


def w3(job: Job) -> None:
    """The learning rates, returns and replay of RLlib's own example for Pendulum-v1."""
    replay = {"type": "PrioritizedEpisodeReplayBuffer", "capacity": 100_000, "alpha": 1.0, "beta": 0.0}
    config = (
        SACConfig()
        .environment("Pendulum-v1", env_config={"disable_env_checker": True})
        .training(
            initial_alpha=1.001,
            actor_lr=2e-4,
            critic_lr=8e-4,
            alpha_lr=9e-4,
            n_step=(2, 5),
            train_batch_size_per_learner=256,
            target_network_update_freq=1,
            replay_buffer_config=replay,
            num_steps_sampled_before_learning_starts=256,
        )
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[256, 256], fcnet_activation="relu"))
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=EVALUATE_EVERY_STEPS)
    )
    algorithm = build(job, config)
    module, envs = algorithm.get_module(), gymnasium.make_vec("Pendulum-v1", 20, disable_env_checker=True)

    @torch.no_grad()
    def act(obs: np.ndarray) -> np.ndarray:
        inputs = module.forward_inference({"obs": torch.from_numpy(obs)})["action_dist_inputs"]
        action = module.get_inference_action_dist_cls().from_logits(inputs).to_deterministic().sample()
        return action.numpy() * envs.single_action_space.high

    while True:
        job.evaluate(envs, act, steps_sampled(algorithm.train()))


if __name__ == "__main__":
    serve({"w1": w1, "w2": w2, "w3": w3}, ("ray", "torch", "numpy", "gymnasium"))
