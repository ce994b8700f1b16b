"""Scripted controllers for the benchmark of demonstrations. Those for LunarLander are mediocre on purpose."""

import numpy as np


def _wanted(obs: np.ndarray) -> tuple[float, float]:
    """Returns how hard to thrust, and how hard to turn. It brakes late, and does not steer for the pad."""
    _, y, x_speed, y_speed, angle, spin, left_leg, right_leg = obs
    if left_leg or right_leg:
        return -0.5 * y_speed, 0.0
    tilt = np.clip(0.5 * x_speed, -0.4, 0.4)
    return -0.7 * y - 0.5 * y_speed, 0.5 * (tilt - angle) - spin


def lander(obs: np.ndarray) -> int:
    thrust, turn = _wanted(obs)
    if thrust > max(abs(turn), 0.05):
        return 2
    return 3 if turn < -0.05 else 1 if turn > 0.05 else 0


def continuous_lander(obs: np.ndarray) -> np.ndarray:
    thrust, turn = _wanted(obs)
    return np.clip([20 * thrust - 1, -20 * turn], -1, 1)


def pole(obs: np.ndarray) -> int:
    """Balances CartPole's pole, and keeps its cart near the middle."""
    return int(obs @ (0.1, 0.3, 3.0, 1.0) > 0)


def pendulum(obs: np.ndarray) -> np.ndarray:
    """Pumps energy into the pendulum, and catches it at the top."""
    cosine, sine, speed = obs
    if cosine > 0.85:
        return np.clip([-10 * sine - 2 * speed], -2, 2)
    missing_energy = 15 * (1 - cosine) - speed**2 / 2
    return np.clip([missing_energy * (speed or 1.0)], -2, 2)
