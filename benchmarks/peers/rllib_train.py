"""Trains RLlib on one workload."""

import os

import ray
import torch
from job import Job, serve
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

MLP = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)


def build(job: Job, config: AlgorithmConfig) -> Algorithm:
    torch.set_num_threads(1)
    # Even with no remote worker, RLlib would otherwise start Ray by itself, and with the defaults.
    ray.init(num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False, _node_ip_address="127.0.0.1")
    return config.debugging(seed=job.seed).build_algo()


def steps_sampled(result: dict) -> int:
    return int(result.get("env_runners", {}).get("num_env_steps_sampled_lifetime", 0))


def w1(job: Job) -> None:
    """On two cores, one runner of 64 or of 512 environments, and two of 128, were no faster."""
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
    """Few large updates in one process, as in mqrl's preset: RLlib's cost is in its steps and its calls."""
    steps = 0

    def on_episode_end(episode, prev_episode_chunks, **_) -> None:
        # An episode is cut wherever a batch ends, and each chunk knows only its own return.
        job.played([sum(chunk.get_return() for chunk in (*(prev_episode_chunks or ()), episode))], steps)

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


if __name__ == "__main__":
    serve({"w1": w1, "w2": w2}, ("ray", "torch", "numpy", "gymnasium"))
