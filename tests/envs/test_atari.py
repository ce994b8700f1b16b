from contextlib import closing

import numpy as np
import pytest

from mqrl.envs.gymnasium import PythonBatch
from mqrl.envs.make import make_batch
from mqrl.envs.vector import VectorBatch
from mqrl.run.configure import load_config
from tests.support.small_runs import small_run

pytest.importorskip("ale_py", reason="the atari extra is not installed")

both_kinds = pytest.mark.parametrize("vector", ["native", "python"])


def games(target, vector="auto", **kwargs):
    config = load_config(target, {"collector.vector": vector, "env.kwargs": kwargs, "env.info": ["lives"]})
    return closing(make_batch(config, 1))


@both_kinds
def test_an_episode_is_a_whole_game_with_its_real_score(vector):
    rng, rewards, lives = np.random.default_rng(0), [], set()
    with games("ALE/SpaceInvaders-v5", vector) as envs:
        envs.reset(0)
        assert type(envs) is (VectorBatch if vector == "native" else PythonBatch)
        assert str(envs.spec.observation) == "Box(4x84x84, uint8)"
        for _ in range(3000):
            step = envs.step([rng.integers(6, size=1)])
            rewards.append(step.reward[0])
            lives.add(envs.info.take()[0, 0])
            if step.terminated[0]:
                break
    assert step.terminated[0]
    assert lives >= {3, 2, 1}
    assert max(rewards) >= 5  # the cheapest invader


@both_kinds
def test_a_game_that_is_cut_gives_its_last_frames_and_starts_afresh(vector):
    with games("PongNoFrameskip-v4", vector, max_num_frames_per_episode=100) as envs:
        before = envs.reset(0)[0][0].copy()
        for _ in range(30):
            step = envs.step([np.full(1, 2)])
            if step.truncated[0]:
                break
            before = step.obs[0].copy()
    ((last,),) = step.final
    np.testing.assert_array_equal(last[:3], before[0, 1:])
    assert not step.obs[0][0, :3].any()


@both_kinds
def test_pong_takes_under_two_kilobytes_a_step_on_the_wire(vector):
    run = small_run("ALE/Pong-v5", collector__vector=vector, collector__envs=2, collector__segment_steps=32)
    for _ in range(3):
        message = run.message()
        assert len(message) / 64 < 2000
    assert run.accept(message)["obs.0"].shape == (33, 2, 4, 84, 84)


def test_ram_is_left_as_it_is_and_the_emulator_keeps_quiet(capfd):
    with games("ALE/Frostbite-v5", obs_type="ram") as envs:
        envs.reset(0)
        assert str(envs.spec.observation) == "Box(128, uint8)"
    assert capfd.readouterr() == ("", "")
