import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image

import mqrl
from mqrl.broker.connection import Broker
from mqrl.broker.registry import Member
from mqrl.broker.view import read_view
from mqrl.evaluator.on_request import Video
from tests.support.metric_envs import Lock
from tests.support.runs import dice_run, random_weights, record_run, store_version
from tests.support.servers import free_port, wait_until

LOCK = "tests.support.metric_envs:Lock"
PRIZES = [np.random.default_rng(2**30 + n).random() for n in range(5)]


def test_eval_gives_the_mean_and_interval_of_fixed_seeds_whatever_the_environment_prints(cli):
    dice_run("runs", {"collector.envs": 2}, fault="noisy")
    ended = cli("eval", "--episodes", "5", "--json")
    half = 2.776 * np.std(PRIZES, ddof=1) / np.sqrt(5)  # Student's t with four degrees of freedom
    assert ended.json["returns"] == PRIZES
    assert ended.json["mean"] == pytest.approx(np.mean(PRIZES))
    assert ended.json["interval"] == pytest.approx([np.mean(PRIZES) - half, np.mean(PRIZES) + half])
    assert (ended.json["version"], ended.json["lengths"], ended.json["cut"]) == (1, [3] * 5, 0)
    assert "from C" in ended.err


def test_an_endless_episode_is_cut_and_an_absent_redis_is_done_without(cli):
    dice_run("runs", {"eval.max_episode_steps": 20}, fault="endless")
    ended = cli("eval", "--episodes", "1", "--redis", f"redis://127.0.0.1:{free_port()}")
    assert f"scores {PRIZES[0]:.4g} in one episode of 20 steps" in ended.out
    assert "1 of 1 had not ended" in ended.out
    assert "as if the run were not live" in ended.err


def test_beside_a_live_run_eval_holds_a_slot_of_its_own(cli, redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr("mqrl.broker.registry.WORKER_TTL_S", 1000)
    _, record = dice_run("runs", {"collector.envs": 4}, notes=str(tmp_path))
    broker = Broker(redis_url, "dice", record.id)
    Member(broker, "collector", 0).beat({"role": "collector"})

    def join_meanwhile():
        try:
            wait_until(lambda: list(tmp_path.glob("index-*")), 100)
            late = Member(broker, "late", 0)
            late.beat({"role": "collector"})
            return late.slot
        finally:
            (tmp_path / "go").touch()

    with ThreadPoolExecutor() as pool:
        late_slot = pool.submit(join_meanwhile)
        assert cli("eval", "--episodes", "2", "--redis", redis_url).status == 0
    assert sorted(file.name for file in tmp_path.glob("index-*")) == ["index-4", "index-5"]
    assert late_slot.result() == 2
    assert read_view(broker).workers.keys() == {"collector", "late"}


def test_the_video_shows_the_first_episode(cli, docking):
    result = cli("eval", "--store", docking, "--episodes", "2", "--video", "first.mp4", "--json").json
    assert result["video"]["return"] == pytest.approx(result["returns"][0], rel=1e-4)
    about, *frames = imageio_ffmpeg.read_frames("first.mp4")
    assert (about["size"], about["fps"], len(frames)) == ((128, 128), 20, 50)
    assert frames[0] != frames[-1]
    assert [file.name for file in Path().iterdir()] == ["first.mp4"]


def test_cartpole_is_filmed_as_a_gif(cli):
    env = gym.make("CartPole-v1")
    objects, record = record_run(
        "runs", "pole", "CartPole-v1", env.observation_space, env.action_space, {"eval.max_episode_steps": 4}
    )
    store_version(objects, 1, random_weights(record))
    assert cli("eval", "--video", "pole.GIF", "--json").json["video"]["frames"] == 4
    with Image.open("pole.GIF") as film:
        assert (film.size, film.n_frames) == ((600, 400), 4)
        assert film.convert("RGB").getpixel((0, 0)) == (255, 255, 255)


def test_grey_floats_of_an_odd_size_make_a_video(tmp_path):
    video = Video(tmp_path / "grey.mp4")
    video.add(np.full((9, 7), 0.5), None)
    with pytest.raises(mqrl.BadInput, match="change in size"):
        video.add(np.zeros((3, 3)), None)
    with pytest.raises(mqrl.BadInput, match="returned None"):
        video.add(None, None)
    video.close()
    about, frame = imageio_ffmpeg.read_frames(str(tmp_path / "grey.mp4"))
    assert about["size"] == (8, 10)
    assert frame[0] == pytest.approx(127, abs=8)


def test_a_missing_video_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(mqrl.BadInput, match=r"pip install .*\[video\]"):
        Video(Path("first.mp4"))


@pytest.mark.parametrize(
    ("fault", "words", "status", "complaint"),
    [
        ("", ["--video", "first.mp4"], 2, "cannot be filmed: it has no render()"),
        ("", ["--video", "first.avi"], 2, "must end in .mp4 or .gif"),
        ("", ["--episodes", "0"], 2, "--episodes"),
        ("", ["--seed", "-1"], 2, "--seed"),
        ("", ["--set", "wind=2"], 2, "An argument of the environment is env.kwargs.NAME"),
        ("", ["--version", "best"], 2, "has no best version"),
        ("infinite", [], 1, "A reward was not finite"),
        ("constructor", [], 1, "RuntimeError: no licence"),
    ],
)
def test_a_failed_evaluation_says_why_and_leaves_nothing(cli, fault, words, status, complaint):
    dice_run("runs", fault=fault)
    ended = cli("eval", "--json", *words)
    assert (ended.status, ended.out) == (status, "")
    assert complaint in ended.err
    assert [file.name for file in Path().iterdir()] == ["runs"]


def lock_run(settings):
    objects, record = record_run("runs", "lock", LOCK, Lock.observation_space, Lock.action_space, settings)
    store_version(objects, 1, {name: 0 * array for name, array in random_weights(record).items()})


@pytest.mark.slow
def test_eval_takes_a_seed_sampled_actions_and_a_variant_over_the_evaluators(cli):
    lock_run({"env.kwargs": {"prize": 2, "keys": 9}, "eval.kwargs": {"prize": 3, "keys": 2}})
    words = ["--sample", "--seed", "7", "--set", "env.kwargs.prize=5", "--set", "env.episode_info.seed=last"]
    ended = cli("eval", "--json", "--episodes", "3", *words)
    assert (ended.json["returns"], ended.json["info"]) == ([5] * 3, {"success": 1, "seed": 8})
    assert "keys: 9 -> 2" in ended.err

    settings = {"env.target": lambda keys, prize: Lock(keys, prize[0]), "env.kwargs.prize": np.ones(1)}
    report = mqrl.evaluate(sample=True, seed=7, episodes=3, settings=settings)
    assert (report.returns, report.lengths) == ([1] * 3, ended.json["lengths"])
    with pytest.raises(mqrl.BadInput, match="differs from the run's"):
        mqrl.evaluate(settings={"env.kwargs.sight": 2})
    with pytest.raises(mqrl.BadInput, match="Have it pass its arguments on"):
        mqrl.evaluate(settings={"env.target": lambda: Lock()})
    with pytest.raises(mqrl.BadInput, match=r"result\.run, and not by a Report"):
        mqrl.evaluate(report)


@pytest.mark.slow
def test_a_variant_is_tried_before_it_is_recorded_and_is_part_of_the_task(cli):
    init = ("init", LOCK, "--run", "lock", "--set")
    for setting, complaint in (("prise=2", "Did you mean 'prize'"), ("sight=2", "the spaces change")):
        ended = cli(*init, f"eval.kwargs.{setting}")
        assert (ended.status, complaint in ended.err, list(Path().glob("runs/*/config"))) == (2, True, [])
    assert cli(*init, "eval.kwargs.prize=2").status == 0
    for setting in ("eval.kwargs.prize=3", "eval.metric=success"):
        assert f"The task has changed:\n  {setting.partition('=')[0]}" in cli(*init, setting).err
