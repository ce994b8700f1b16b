import io
import tracemalloc
import zipfile

import gymnasium as gym
import numpy as np
import pytest

from mqrl.envs.describe import describe
from mqrl.errors import BadInput
from mqrl.run.demos import steps
from mqrl.run.demos.episodes import episodes_of
from mqrl.run.demos.minari import write_minari
from mqrl.run.demos.npz import read_npz
from mqrl.run.stored import demos as stored
from tests.support.demonstrators import STEPS, Nested, Pointing, demo_run, logs
from tests.support.in_process import first_record
from tests.support.small_runs import assert_same_tensors, small_config, steps_of

pytestmark = pytest.mark.usefixtures("brief_cloning")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(steps, "BLOCK_STEPS", 10)


def record_for(source, env="Pointing", **kwargs):
    return first_record(
        small_config(f"tests.support.demonstrators:{env}", "ppo", kwargs, start__demos=str(source))
    )


def read(tmp_path, arrays, *, save=np.savez, **kwargs):
    save(file := tmp_path / "logs.npz", **arrays)
    record = record_for(file, **kwargs)
    return list(steps.demonstrations(read_npz(str(file), record.spec), record, file.name))


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def with_last_observations(arrays):
    ends = np.flatnonzero(arrays["terminals"] | arrays["timeouts"])
    every = np.insert(arrays["observations"], ends + 1, arrays["next_observations"][ends], axis=0)
    return without(arrays, "next_observations") | {"observations": every}


ORDINARY = {
    "float64": lambda a: {name: array.astype(np.float64) for name, array in a.items()},
    "a trailing axis": lambda a: {name: array[..., None] for name, array in a.items()},
    "a leading axis": lambda a: {name: array[None] for name, array in a.items()},
    "no axis of one": lambda a: a | {"actions": a["actions"].ravel()},
    "no next observations": lambda a: without(a, "next_observations"),
    "no last next observation": lambda a: a | {"next_observations": a["next_observations"][:-1]},
    "one more observation": lambda a: (
        without(a, "next_observations")
        | {"observations": np.vstack([a["observations"], a["next_observations"][-1]])}
    ),
    "each episode's last observation": with_last_observations,
    "dones for terminals": lambda a: without(a, "terminals") | {"dones": a["terminals"]},
    "dones at every end": lambda a: without(a, "terminals") | {"dones": a["terminals"] | a["timeouts"]},
    "other names": lambda a: dict(
        zip(("Obs", "action", "Reward", "terminated", "truncated"), a.values(), strict=False)
    ),
    "by column, big-endian": lambda a: {name: np.asfortranarray(array, ">f8") for name, array in a.items()},
    "other arrays, even pickled": lambda a: a | {"infos": np.array([{}]), "qpos": np.zeros(3)},
}


@pytest.mark.parametrize("discrete", [False, True])
def test_ordinary_differences_give_the_very_same_demonstrations(tmp_path, discrete):
    clean = logs(discrete=discrete)
    expected = read(tmp_path, clean, discrete=discrete)

    learned = ~clean["timeouts"]
    np.testing.assert_array_equal(steps_of(expected, "obs.0"), clean["observations"][learned])
    np.testing.assert_array_equal(steps_of(expected, "terminated"), clean["terminals"][learned])
    going_on = learned & ~clean["terminals"]
    after = np.concatenate([segment["obs.0"][1:, 0] for segment in expected])
    np.testing.assert_array_equal(after[going_on], clean["next_observations"][going_on])
    assert np.concatenate([segment["episodes"] for segment in expected]).tolist() == [[STEPS, STEPS]] * 6
    for change in ORDINARY.values():
        found = read(tmp_path, change(clean), save=np.savez_compressed, discrete=discrete)
        for ours, theirs in zip(found, expected, strict=True):
            assert_same_tensors(ours, theirs)


@pytest.mark.parametrize("separator", "/.")
def test_each_part_of_a_dict_is_an_array_and_the_mask_is_checked(tmp_path, separator):
    time = np.arange(12) % 4
    parts = {
        "observations": {"at": time % 3 - 1, "far": np.c_[time, time], "action_mask": np.eye(3)[time % 3]},
        "actions": {"gear": time % 3, "push": np.c_[time, -time]},
    }
    arrays = {f"{name}{separator}{key}": own for name in parts for key, own in parts[name].items()}
    arrays |= {"rewards": time, "timeouts": time == 3}
    found, learned = read(tmp_path, arrays, env="Nested"), time[time < 3]

    np.testing.assert_array_equal(steps_of(found, "mask"), np.eye(3)[learned])
    np.testing.assert_allclose(5 * steps_of(found, "real"), np.c_[learned, -learned], atol=1e-6)
    with pytest.raises(BadInput, match=r"episode 0, step 1 .* its mask forbids"):
        read(tmp_path, arrays | {f"actions{separator}gear": 0 * time}, env="Nested")
    with pytest.raises(BadInput, match="no array 'observations/far'"):
        read(tmp_path, without(arrays, f"observations{separator}far"), env="Nested")


def test_damage_is_found_in_an_array_whose_last_row_is_not_needed(tmp_path):
    obs = np.zeros((3, 210, 160, 3), np.uint8)
    flags = {"rewards": np.zeros(2), "terminals": [0, 1]}
    np.savez(file := tmp_path / "logs.npz", observations=obs, actions=np.zeros(2), **flags)
    data = file.read_bytes()
    file.write_bytes(data[:1000] + b"\x01" + data[1001:])
    spec = describe(gym.spaces.Box(0, 255, obs.shape[1:], np.uint8), gym.spaces.Discrete(2), None)

    with pytest.raises(BadInput, match="Bad CRC"):
        list(read_npz(str(file), spec))


def test_rows_in_any_order_keep_their_own_next_observations_and_have_no_score(tmp_path):
    arrays = {name: array[::-1] for name, array in without(logs(), "timeouts").items()}
    found = read(tmp_path, arrays)

    going_on = ~steps_of(found, "terminated")
    times = np.concatenate([segment["obs.0"][1:, 0, 1][segment["valid"][:, 0]] for segment in found])
    np.testing.assert_array_equal(times[going_on], steps_of(found, "obs.0")[going_on, 1] + 1)
    assert len(times) == 6 * STEPS - 1
    assert sum(len(segment["episodes"]) for segment in found[:-1]) == 0


def changed(name, row, value):
    def change(arrays):
        arrays[name] = arrays[name].astype(np.float64)
        arrays[name][row] = value
        return arrays

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            changed("observations", (23, 1), np.nan),
            r"episode 3, step 2 \(row 23\), the observation\[1\] is nan",
        ),
        (changed("observations", (7, 0), 300), r"episode 1, step 0 .* is 300, outside \[-1, 10\]"),
        (changed("actions", 41, 7.5), r"episode 5, step 6 .* action\[0\] is 7.5, outside \[3, 7\]"),
        (
            lambda a: changed("rewards", 12, np.inf)(changed("actions", 13, 0)(a)),
            "episode 1, step 5 .* reward is inf",
        ),
        (
            lambda a: a | {"actions": np.ones((42, 2))},
            r"episode 0, step 0 .* has shape \(2,\), and should have \(1,\)",
        ),
        (lambda a: a | {"actions": a["actions"][:-2]}, "'actions' has 40 rows, and 'rewards' has 42"),
        (lambda a: a | {"observations": a["observations"].astype(object)}, "loads no pickle"),
        (lambda a: without(a, "rewards"), "no array 'rewards'. It has: observations, actions"),
        (lambda a: without(a, "terminals", "timeouts"), "no array 'terminals'"),
        (changed("terminals", 4, 0.5), "Row 4 of 'terminals' in logs.npz is 0.5"),
        (lambda a: a | {"terminals": a["terminals"].astype(str)}, "is 'False', and not 0 or 1"),
        (
            lambda a: changed("rewards", 23, np.nan)(without(a, "timeouts")),
            r"episode 3, step 2 \(row 23\), the reward is nan",
        ),
        (lambda a: {name: array[:0] for name, array in a.items()}, "has no steps"),
    ],
)
def test_the_first_mismatch_is_named(tmp_path, change, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, change(logs()))


def test_a_missing_or_damaged_file_is_refused(tmp_path):
    np.savez(file := tmp_path / "logs.npz", **logs())
    data = file.read_bytes()
    for damaged in (data[:-30], data[:200] + bytes(8) + data[208:], b"observations,actions"):
        file.write_bytes(damaged)
        with pytest.raises(BadInput, match="Cannot read"):
            stored.check_data_set(record_for(file), lambda: None)
    with zipfile.ZipFile(io.BytesIO(data)) as whole, zipfile.ZipFile(file, "w") as archive:
        for name in whole.namelist():
            archive.writestr(name, whole.read(name)[: -8 if name == "actions.npy" else None])
    with pytest.raises(BadInput, match="'actions' is cut short"):
        stored.check_data_set(record_for(file), lambda: None)
    with pytest.raises(BadInput, match="There is no file"):
        stored.check_data_set(record_for(tmp_path / "other.npz"), lambda: None)


@pytest.mark.slow
def test_a_large_file_is_copied_a_little_at_a_time_and_the_run_needs_only_its_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "BLOCK_STEPS", 2000)
    monkeypatch.setattr(stored, "INCREMENT_BYTES", 50_000)
    wide = {"observations": np.longdouble, "next_observations": np.longdouble, "actions": np.longdouble}
    arrays = {name: np.concatenate([own] * 2000, dtype=wide.get(name)) for name, own in logs().items()}
    np.savez(file := tmp_path / "logs.npz", **arrays)
    monkeypatch.setattr("mqrl.training.demo_replay.MOST_CRITIC_STEPS", 1)
    run = demo_run(file, "td3")
    tracemalloc.start()
    stored.copy_data_set(run.objects, run.record, lambda: None)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < file.stat().st_size / 3

    file.unlink()
    run.learner.demos.start_afresh()
    run.restart()
    assert run.trainer.demos.steps == np.count_nonzero(arrays["timeouts"] == 0)
    assert run.learner.demos.summary()["episodes"] == 12_000


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_data_set_of_minaris_own_collector_trains_offline_to_its_authors_score(minari, monkeypatch):
    monkeypatch.setattr("mqrl.training.imitation.MOST_STEPS", 200)
    env = minari.DataCollector(
        gym.make(
            gym.envs.registration.EnvSpec("Pointing-v0", f"{Pointing.__module__}:Pointing"), discrete=True
        )
    )
    for seed in range(8):
        obs, _ = env.reset(seed=seed)
        for _ in range(STEPS):
            obs = env.step(np.int64(obs[0]))[0]
    env.create_dataset("tests/pointing-v0")
    run = demo_run("minari:tests/pointing-v0", "dqn", kwargs={"discrete": True}, algo__offline=True)
    run.demonstrate()
    for _ in range(20):
        run.update()

    assert run.learner.demos.summary() == {
        "state": "learned",
        "episodes": 8,
        "steps": 52,
        "return_mean": STEPS,
    }
    assert run.steps == 20 * run.config.batch_size
    assert run.score() >= 0.9 * STEPS
    with pytest.raises(BadInput, match=r"episode 0, step 0, the action has shape \(\)|has no array"):
        stored.check_data_set(record_for("minari:tests/pointing-v0", "Nested"), lambda: None)
    with pytest.raises(
        BadInput, match="no Minari data set 'tests/pointin-v0'.*Did you mean 'tests/pointing-v0'"
    ):
        stored.check_data_set(record_for("minari:tests/pointin-v0"), lambda: None)


def test_an_archive_loads_in_minari_with_every_step_and_comes_back(minari):
    run = demo_run(
        "drive", env="Nested", start__demo_episodes=2, collector__envs=2, collector__segment_steps=3
    )
    segments = [*run.demonstrate(), *(run.collect() for _ in range(3))]
    written = write_minari("tests/nested-v0", run.record, "run", segments)
    data = minari.load_dataset("tests/nested-v0")

    assert (written["episodes"], written["steps"]) == (data.total_episodes, data.total_steps) == (8, 8 + 18)
    assert (data.observation_space, data.action_space) == (Nested.observation_space, Nested.action_space)
    assert [len(episode) for episode in data] == [4] * 6 + [1] * 2
    for episode in data:
        assert episode.observations["far"][:, 0].tolist() == [t + 0.5 for t in range(len(episode) + 1)]
        np.testing.assert_allclose(episode.actions["push"].sum(axis=1), episode.rewards, atol=1e-5)
        assert (episode.actions["gear"] == episode.observations["action_mask"][:-1].argmax(axis=1)).all()
    again = stored.check_data_set(record_for("minari:tests/nested-v0", "Nested"), lambda: None)
    score = pytest.approx(np.mean([episode.rewards.sum() for episode in data if len(episode) == 4]))
    assert (again.steps, again.episodes, again.return_mean) == (18, 6, score)  # the last two never ended
    for name, message in (
        ("tests/nested-v0", "already"),
        ("../nested-v0", "no Minari id"),
        ("nested", "no Minari id"),
    ):
        with pytest.raises(BadInput, match=message):
            write_minari(name, run.record, "run", segments)


def test_episodes_are_not_joined_across_a_dropped_segment():
    run = demo_run(start__demo_episodes=1, collector__envs=1, collector__segment_steps=3)
    run.demonstrate()
    first, _, *rest = (run.collect() for _ in range(4))

    episodes = list(episodes_of([first, *rest]))
    assert [own.obs[0][:-1, 1].tolist() for own in episodes] == [[0, 1, 2], [6], [0, 1, 2, 3, 4]]
    assert not any(own.is_whole for own in episodes)
