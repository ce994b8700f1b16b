"""The running statistics of observations and rewards, against plain formulas and with wild values."""

import logging

import numpy as np
import pytest
from gymnasium import spaces

from mqrl.acting.input_statistics import InputStatistics
from mqrl.acting.reward_statistics import RewardStatistics, reward_grids
from mqrl.envs.describe import describe
from tests.support.parts import net_spec_for


def counted(batches, dtype=np.float32, **settings):
    space = spaces.Box(0, 255, batches[0].shape[1:], dtype)
    statistics = InputStatistics(net_spec_for(describe(space, spaces.Discrete(2)), **settings))
    for batch in batches:
        before = batch.copy()
        statistics.merge(len(batch), statistics.summarize({0: batch}))
        np.testing.assert_array_equal(batch, before)
    return statistics.buffers()


def rewards_of(*tables, terminated=False):
    statistics = RewardStatistics()
    for table in tables:
        valid = np.ones(np.shape(table), bool)
        segment = {"reward": np.float32(table), "valid": valid, "terminated": valid & terminated}
        statistics.add(*reward_grids([segment], None))
    return statistics


def test_the_normaliser_merges_uneven_batches_without_losing_small_spreads():
    samples = np.random.default_rng(0).normal([1e9, 1e-3, 0, 0], [1e4, 1e-6, 1e-10, 0], (1000, 4))
    found = counted(np.split(samples, [20, 21, 50, 700]))
    np.testing.assert_allclose(found["mean"], samples.mean(axis=0))
    np.testing.assert_allclose(found["scale"][:3], 1 / samples.std(axis=0)[:3], rtol=1e-6)
    assert np.isfinite(np.float32(found["scale"])).all()


@pytest.mark.parametrize("when", [0, 700, 9000])
@pytest.mark.parametrize("size", [1e4, -1e6, 1e30])
def test_one_wild_observation_hardly_moves_the_normaliser_and_is_named(when, size, caplog):
    samples = np.random.default_rng(0).normal(3, 2, (10_000, 2))
    samples[when, 1] = size
    with caplog.at_level(logging.WARNING):
        found = counted(np.split(samples, 40))
    np.testing.assert_allclose([found["mean"], 1 / found["scale"]], [[3, 3], [2, 2]], rtol=0.06)
    assert [f"observation[1] was {size:g}" in line for line in caplog.messages] == [True]


@pytest.mark.parametrize("wild", [False, True])
def test_a_rare_flag_is_scaled_by_its_real_values_even_if_its_first_was_wild(wild):
    samples = np.zeros((20_000, 1))
    samples[300::200] = 5
    samples[100] = 1e6 * wild
    assert 1 / counted(np.split(samples, 200))["scale"][0] == pytest.approx(5 * 0.005**0.5, rel=0.25)


@pytest.mark.parametrize("share", [1, 0.05])
def test_a_feature_that_grows_a_thousandfold_in_some_or_all_steps_is_followed(share):
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 1, (100_000, 1))
    samples[20_000:] *= np.where(rng.random((80_000, 1)) < share, 1000, 1)
    assert 1 / counted(np.split(samples, 100))["scale"][0] == pytest.approx(samples.std(), rel=0.15)


@pytest.mark.parametrize("side", [5, 40])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("when", [3, 150])
def test_each_channel_is_scaled_by_its_own_values_and_not_by_a_wild_frame(side, last, when, caplog):
    frames = (
        np.random.default_rng(0)
        .integers([0, 5000, -4], [11, 5003, 3], (200, side, side, 3))
        .astype(np.float32)
    )
    frames[when, 1, 1] = 1e6
    frames = frames if last else np.moveaxis(frames, -1, 1)
    offset, scale = counted(np.split(frames, 4))["range_0"].reshape(2, 3, -1)
    np.testing.assert_allclose(offset.T, np.broadcast_to([0, 5000, 0], offset.T.shape))
    np.testing.assert_allclose(1 / scale.T, np.broadcast_to([10, 2, 4], offset.T.shape))
    assert "observation was 1e+06" in caplog.text


@pytest.mark.parametrize("last", [False, True])
def test_centering_takes_off_a_fixed_background_and_not_a_wild_frame(last):
    rng = np.random.default_rng(0)
    background = rng.uniform(100, 150, (3, 40, 44)).astype(np.float32)
    frames = np.repeat(background[None], 280, axis=0)
    frames[70:, :, 5, 6] += 80  # lit for three quarters of the time
    frames[140, :, 1, 1] = 1e6
    expected = background.copy()
    expected[:, 5, 6] += 60
    given = np.moveaxis(frames, 1, -1) if last else frames
    offset, scale = counted(np.split(given, [70]), image_scale="centered")["range_0"]
    np.testing.assert_allclose(offset, expected, rtol=1e-5)
    reach = frames[-1].max(axis=(1, 2)) - background.min(axis=(1, 2))
    np.testing.assert_allclose(1 / scale, np.broadcast_to(reach[:, None, None], scale.shape), rtol=1e-5)


def test_a_board_is_not_centered():
    boards = [np.random.default_rng(0).integers(0, 2, (50, 5, 5, 3)).astype(np.float32)]
    assert not counted(boards, image_scale="centered")["range_0"][0].any()


def test_a_rare_code_on_a_board_widens_its_range_and_a_table_keeps_its_small_cells():
    boards = np.random.default_rng(0).integers(0, 2, (4000, 4, 4, 2)).astype(np.float32)
    boards[1000::100, 2, 2, 0] = 20
    boards[:, 0, 0, 1] *= 1e-3
    scale = counted(np.split(boards, 40))["range_0"][1]
    assert (1 / scale[0] == 20).all()
    assert (1 / scale[1, 0, :2]).tolist() == pytest.approx([1e-3, 1])


def test_declared_bounds_and_raw_vectors_are_left_alone():
    assert counted([np.ones((4, 5, 5, 3), np.uint8)], np.uint8, image_scale="declared") == {}
    assert counted([np.ones((4, 5))], normalize_obs=False) == {}


@pytest.mark.parametrize(
    ("reward", "terminated", "size"),
    [([2, 2], False, 2 / (1 - 0.9)), ([2, 2], True, 2), ([1, -1], False, (1 - 0.81) ** -0.5)],
)
def test_the_return_scale_is_the_size_of_a_discounted_return(reward, terminated, size):
    assert rewards_of([reward], terminated=terminated).return_size(0.9) == pytest.approx(size)
    assert not rewards_of([[0, 0]]).known


def with_reward(value, rows=slice(3, 4)):
    table = np.ones((16, 4))
    table[rows] = value  # in every column, as when agents share it
    return table


@pytest.mark.parametrize("before", [0, 5])
@pytest.mark.parametrize("rows", [slice(3, 4), slice(3, 8)])
def test_a_wild_reward_or_one_burst_of_them_is_cut_named_and_left_out_of_the_scale(before, rows, caplog):
    found = rewards_of(*[with_reward(1)] * before, with_reward(-1e9, rows), with_reward(1))
    assert (found.limit, found.extremes.tolist()) == (100, [0, 1])
    assert found.reward_size() == pytest.approx(1, abs=0.1)
    assert ["a reward of -1e+09" in line for line in caplog.messages] == [True]


def test_a_rare_reward_is_believed_in_full_once_it_has_come_three_times():
    quiet, rare = [with_reward(1)] * 300, with_reward(-1e6)
    assert rewards_of(rare, *quiet, rare).limit == 100
    found = rewards_of(rare, *quiet, rare, *quiet, rare)
    assert found.limit > 1e6
    assert found.return_range(0.9)[0] <= -1e6


def test_a_wild_reward_that_was_the_first_of_a_sparse_task_is_forgotten_at_the_first_real_one():
    found = rewards_of([[0], [1e9]], [[0], [0]], [[0], [1]])
    assert (found.limit, found.reward_size()) == (100, pytest.approx(0.5**0.5))


def test_large_rewards_that_have_ceased_are_forgotten_but_not_those_that_were_always_rare(caplog):
    def quiet(steps):
        return [np.ones((100, 10))] * (steps // 1000)

    glitch = with_reward(-1e9)
    found = rewards_of(*quiet(1000), glitch, glitch, glitch, *quiet(19_000))
    assert (found.reward_size() > 1e7, "keep coming" in caplog.text) == (True, True)
    found = rewards_of(*quiet(1000), glitch, glitch, glitch, *quiet(22_000))
    assert (found.limit, found.reward_size()) == (100, 1)
    assert rewards_of(*[glitch, *quiet(50_000)] * 3, *quiet(100_000)).limit > 1e9


@pytest.mark.parametrize("frames", [[300, 301], [300, 3000]])
def test_two_wild_pixels_do_not_spoil_a_picture_whose_extremes_never_vary(frames, caplog):
    pictures = np.random.default_rng(0).integers(0, 2, (4000, 1, 40, 40)).astype(np.float32)
    pictures[frames, 0, 5, 5] = 1e6
    assert counted(np.split(pictures, 16))["range_0"].ravel().tolist() == [0, 1]
    assert "observation was 1e+06" in caplog.text


def test_one_large_cell_does_not_drown_a_large_table():
    tables = np.random.default_rng(0).integers(0, 2, (100, 40, 40)).astype(np.float32)
    tables[:, 0, 0] = 3e4
    assert 1 / counted([tables])["range_0"][1, 0, 0, :2] == pytest.approx([3e4, 1])
