"""Trains on an object that only this script has: python script.py STORE STEPS [debug]"""

import sys

import gymnasium as gym
import numpy as np

import mqrl


def make(gains):
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda obs: obs * gains, None)


if __name__ == "__main__":
    store, steps, *debug = sys.argv[1:]
    settings = {"env.kwargs.gains": np.float32([1, 0.5, 1, 0.5]), "network.hidden": [8], "eval.episodes": 2}
    settings |= {"learner.device": "cpu", "algo.batch_steps": 64, "publish.keep": 2}
    settings |= {"collector.count": 1, "collector.envs": 4, "collector.segment_steps": 8}
    mqrl.train(make, run="object", store=store, steps=int(steps), settings=settings, debug=bool(debug))
