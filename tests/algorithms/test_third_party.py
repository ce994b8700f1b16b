"""Other people's environments, which no default was chosen for, with no setting of the algorithm."""

import pytest

from mqrl import load
from tests.support.shell import balances, settings

pytestmark = pytest.mark.slow

FACTORIES = """
import gymnasium as gym

def door_key():
    from minigrid.wrappers import ImgObsWrapper
    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0"))
"""
# When a sparse reward is first found is luck, which a seed fixes only in lockstep.
DEFAULT_BATCH = settings("collector.count=1", "collector.envs=32", "collector.segment_steps=64")
REPEATABLE = " ".join(["--seed 1", *settings("staleness.lockstep=true"), *DEFAULT_BATCH])


@pytest.mark.parametrize(
    ("target", "steps", "least"),
    [
        (f"mine.py:door_key {REPEATABLE}", 62_000, 0.8),
        (f"minigrid:MiniGrid-Empty-5x5-v0 {REPEATABLE}", 20_000, 0.9),  # with its mission, which is text
        ("popgym:popgym-RepeatFirstEasy-v0", 4000, None),
        ("popgym:popgym-HigherLowerEasy-v0", 30_000, 0.4),  # chance is 0
        # Its steps are costly, so auto would choose a replay, whose warm-up outlasts these steps.
        # So would one batch of the default size, several times over.
        ("highway_env:highway-fast-v0 --algo ppo --set algo.batch_steps=256", 600, None),
        ("gymnasium_robotics:PointMaze_UMaze-v3", 640, None),  # for its goals, it gets sac with hindsight
    ],
    ids=lambda value: str(value).split()[0],
)
def test_it_trains_with_nothing_refused_and_no_warning_of_ours(shell, target, steps, least):
    (shell.folder / "mine.py").write_text(FACTORIES)
    ended = shell.run("train", *target.split(), "--steps", steps, "--json", *settings("eval.enabled=false"))
    assert (ended.json["steps"]["quarantined"], balances(ended.json)) == (0, True)
    assert "/mqrl/" not in "".join(line for line in ended.err.splitlines() if "Warning" in line)
    assert ("algo.hindsight = true" in ended.err, "left out of hindsight" in ended.err) == (
        "Maze" in target,
        False,
    )
    assert load(store=shell.folder / "runs").version > 0
    if least is not None:
        assert ended.json["return_mean"] > least
