"""Atari from pixels, with the standard preprocessing: 84x84 grey, 4 frames a step, the last 4 stacked.

Rewards are not clipped and a lost life ends nothing, so a return is the score of a whole game.
"""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration

_FRAMES_A_STEP = 4


def is_game(registration: Registration) -> bool:
    return str(registration.entry_point).startswith("ale_py")


def is_pixel_game(registration: Registration, kwargs: dict[str, Any]) -> bool:
    return is_game(registration) and {**registration.kwargs, **kwargs}.get("obs_type") != "ram"


def fits_native(kwargs: dict[str, Any]) -> bool:
    """Whether ale-py's vector environment takes all of these arguments. It has no game modes, for example."""
    return kwargs.keys() <= {
        "repeat_action_probability",
        "full_action_space",
        "max_num_frames_per_episode",
        "frameskip",
    }


def native_games(registration: Registration, kwargs: dict[str, Any], count: int) -> gym.vector.VectorEnv:
    """Returns `count` copies in ale-py's C++ vector environment, which does the preprocessing itself."""
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(
        **{**registration.kwargs, "frameskip": _FRAMES_A_STEP, **kwargs},
        num_envs=count,
        num_threads=1,
        reward_clipping=False,
        use_fire_reset=False,
        autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
    )


def python_game(registration: Registration, kwargs: dict[str, Any]) -> gym.Env:
    """Returns one copy, preprocessed by Gymnasium's wrappers."""
    game = gym.make(registration, **{**kwargs, "frameskip": 1}, disable_env_checker=True)
    game = gym.wrappers.AtariPreprocessing(game, frame_skip=kwargs.get("frameskip", _FRAMES_A_STEP))
    return gym.wrappers.FrameStackObservation(game, 4, padding_type="zero")


def quieten() -> None:
    """Stops ale-py from logging anything but errors."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
