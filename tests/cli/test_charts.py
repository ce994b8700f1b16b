import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from mqrl.run.stored.events import Row, write_events
from mqrl.store.directory import DirectoryStore
from tests.support.runs import record_run
from tests.support.small_envs import Dice


def charted_run(store, name, returns):
    objects, _ = record_run(store, name, "Own-v0", Dice.observation_space, Dice.action_space)
    for n, value in enumerate(returns):
        chart(objects, n, value)
    return objects


def chart(objects, n, value):
    scalars = {"episodes/return": value, "pipeline/seconds": 2.0 * (n + 1), "train/entropy": -value}
    write_events(objects, "learner", n, [Row(step=100 * (n + 1), time=1e9 + n, scalars=scalars)])


def as_tensorboard_reads(folder):
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def test_tensorboard_reads_every_chart_whole_across_a_resume(cli, docking):
    assert cli("events", "board", "--store", docking).status == 0
    charts = as_tensorboard_reads("board/docking/learner")
    wanted = {
        f"train/{name}" for name in ("policy_loss", "value_loss", "entropy", "kl", "explained_variance")
    }
    wanted |= {f"stages/{stage}" for stage in ("wait", "decode", "update", "publish", "checkpoint")}
    assert charts.keys() >= wanted | {
        "episodes/return",
        "pipeline/lag",
        "pipeline/steps_per_s",
        "info/distance",
    }
    for points in charts.values():
        assert (np.diff([step for step, _ in points]) > 0).all()
    steps = [step for step, _ in charts["train/entropy"]]
    # The first update, the last and the first around the resume, and the last of all.
    assert {1024, 20_480, 21_504, 50_176} <= set(steps)
    assert (np.diff([seconds for _, seconds in charts["pipeline/seconds"]]) > 0).all()
    status = cli("status", "--store", docking, "--json").json
    assert charts["episodes/return"][-1] == (
        status["steps"]["consumed"],
        pytest.approx(status["return_mean"]),
    )
    assert charts["info/distance"][0][1] > 2 * charts["info/distance"][-1][1]


def test_tensorboard_shows_the_latest_settings_beside_the_charts(cli, docking):
    assert cli("events", "board", "--store", docking).status == 0
    for logdir in ("board", str(docking)):
        runs = EventMultiplexer().AddRunsFromDirectory(logdir).Reload()
        context = TBContext(data_provider=MultiplexerDataProvider(runs, logdir))
        query = {"sliceSize": 10, "allowedStatuses": ["STATUS_UNKNOWN"]}
        page = Client(HParamsPlugin(context).list_session_groups_route).post(json=query)
        (group,) = page.json["sessionGroups"]
        wanted = {"algo.name": "ppo", "stop.steps": 50_000, "eval.enabled": False, "env.info": '["distance"]'}
        assert (group["name"], {key: group["hparams"][key] for key in wanted}) == ("docking", wanted)
        assert {"group": "learner", "tag": "episodes/return"} in [m["name"] for m in group["metricValues"]]


def test_events_come_from_s3_and_only_what_is_new_or_changed_is_written(cli, s3_url):
    objects = charted_run(s3_url, "far", [1, 2])

    def counts():
        result = cli("events", "board", "--store", s3_url, "--json").json
        return result["files"], result["fetched"]

    assert counts() == (2, 2)
    assert counts() == (2, 0)
    chart(objects, 1, 5)
    chart(objects, 2, 6)
    assert counts() == (3, 2)
    assert as_tensorboard_reads("board/far/learner")["episodes/return"] == [(100, 1), (200, 5), (300, 6)]


def test_files_that_can_no_longer_change_are_not_read_again(cli, monkeypatch):
    charted_run("runs", "long", range(10))
    cli("events", "board")
    read, get = [], DirectoryStore.get
    monkeypatch.setattr(DirectoryStore, "get", lambda self, key: read.append(key) or get(self, key))
    cli("events", "board")
    assert sorted(int(key[-10:]) for key in read if "/tensorboard/" in key) == [7, 8, 9]


def test_a_new_run_under_an_old_name_replaces_the_old_copy(cli):
    charted_run("runs", "same", range(10))
    cli("events", "board")
    Path("board/same/notes.txt").touch()
    shutil.rmtree("runs")
    charted_run("runs", "same", [7])
    cli("events", "board")
    assert as_tensorboard_reads("board/same/learner")["episodes/return"] == [(100, 7)]
    assert Path("board/same/notes.txt").exists()


def test_a_plot_has_each_runs_returns_and_scores_in_its_own_colour(cli):
    first = charted_run("runs", "first", [1, 2, 4])
    write_events(first, "evaluator", 9, [Row(step=250, time=1e9, scalars={"eval/return": 3})])
    charted_run("runs", "second", [0, 3])
    charted_run("runs", "new", [])
    ended = cli("plot", "curves.png", "--run", "first", "--run", "second", "--run", "new", "--json")
    assert [list(curve.values()) for curve in ended.json["curves"]] == [
        ["first", "episodes/return", [100, 200, 300], [1, 2, 4]],
        ["first", "eval/return", [250], [3]],
        ["second", "episodes/return", [100, 200], [0, 3]],
    ]
    assert "'new' has no episodes/return" in ended.err
    with Image.open("curves.png") as picture:
        pixels = np.asarray(picture.convert("RGB"))
    for colour in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):
        assert (pixels == colour).all(axis=2).sum() > 1000

    by_time = cli("plot", "curves.svg", "--run", "first", "--x", "seconds", "--json").json
    assert [curve["x"] for curve in by_time["curves"]] == [[2, 4, 6], [5]]
    entropy = cli("plot", "curves.pdf", "--run", "first", "--tag", "train/entropy", "--json").json
    assert [curve["y"] for curve in entropy["curves"]] == [[-1, -2, -4]]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["plot", "a.png", "--run", "old", "--tag", "entropy"], "Did you mean 'train/entropy'"),
        (["plot", "a.png", "--run", "new"], "no charts of 'new' yet"),
        (["plot", "a.png", "--run", "olt"], "Did you mean 'old'"),
        (["plot", "a.png"], "several runs"),
        (["plot", "a.txt", "--run", "old"], "must end in .png"),
        (["plot", "a.png", "--run", "old", "--x", "days"], "steps or seconds"),
        (["events", "s3://bucket/runs", "--run", "old"], "goes in --store"),
    ],
)
def test_a_chart_that_cannot_be_had_is_refused(cli, words, complaint):
    charted_run("runs", "old", [1])
    charted_run("runs", "new", [])
    ended = cli(*words)
    assert ended.status == 2
    assert complaint in ended.err
    assert [file.name for file in Path().iterdir()] == ["runs"]
