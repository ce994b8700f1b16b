import numpy as np
import pytest

from mqrl.config.sections import EnvSettings
from mqrl.envs.vector import VectorBatch
from tests.support.known_answers import uneven


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_info_comes_from_real_steps_and_never_from_resets(mode):
    envs = VectorBatch(uneven(mode, "info"), EnvSettings(target="", info=["t"]), lambda: None)
    _, mask = envs.reset(0)
    counted = np.zeros(3, int)
    for _ in range(12):
        step = envs.step([mask.argmax(axis=1), np.zeros((3, 2), np.float32)])
        mask, counted = step.mask, counted + step.valid
    reported = [
        t % length + 1 for length, count in zip((3, 5, 7), counted, strict=True) for t in range(count)
    ]
    assert envs.info.take().tolist() == [[sum(reported), len(reported)]]


def test_the_mode_is_the_instances_own_though_another_was_made_later():
    first, _ = uneven("NEXT_STEP"), uneven("SAME_STEP")
    envs = VectorBatch(first, EnvSettings(target=""), lambda: None)
    envs.reset(0)
    assert [envs.step([np.zeros(3, int)]).valid[0] for _ in range(5)] == [True, True, True, False, True]
