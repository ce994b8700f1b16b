"""An environment of your own: steer a craft to the dock at the centre, and hold it there.

mqrl train examples/docking.toml --steps 100000
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Docking(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, drag: float = 0.2, render_mode: str | None = None):
        self.drag, self.render_mode = drag, render_mode
        self.observation_space = spaces.Dict(
            position=spaces.Box(-1, 1, (2,)), velocity=spaces.Box(-np.inf, np.inf, (2,))
        )
        self.action_space = spaces.Box(-0.05, 0.05, (2,))  # thrust

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform(-1, 1, 2), np.zeros(2)
        return self._observe(), {}

    def step(self, action):
        self.velocity = (1 - self.drag) * self.velocity + action
        self.position = np.clip(self.position + self.velocity, -1, 1)
        distance = float(np.linalg.norm(self.position))
        return self._observe(), -distance, False, False, {"distance": distance}

    def render(self):
        y, x = np.mgrid[1:-1:128j, -1:1:128j]
        picture = np.full((128, 128, 3), 255, np.uint8)
        picture[np.hypot(x, y) < 0.12] = (200, 200, 200)
        picture[np.hypot(x - self.position[0], y - self.position[1]) < 0.06] = (0, 114, 178)
        return picture

    def _observe(self):
        return {"position": self.position.astype(np.float32), "velocity": self.velocity.astype(np.float32)}
