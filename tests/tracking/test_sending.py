"""What is sent, from runs whose charts the tests write themselves."""

import json
import sys
from pathlib import Path

import pytest

import mqrl
from mqrl.config.tables import flatten, parse_assignments
from mqrl.run.configure import load_config
from mqrl.run.stored.events import Row, write_events
from mqrl.store.directory import DirectoryStore
from mqrl.tracking.loop import Sender
from tests.support.runs import record_run
from tests.support.small_envs import Dice
from tests.tracking.trackers import WandbImitation, charted, curves, wandb_curves

WANDB = {"track.wandb.project": "docking"}


def tracked_run(store, settings):
    return record_run(store, "run", "Own-v0", Dice.observation_space, Dice.action_space, settings)


def rows(steps, value, tag="episodes/return"):
    return [Row(step=step, time=1e9 + step, scalars={tag: value}) for step in steps]


class Listener:
    """A `Tracker` that only takes notes."""

    place = "here"

    def __init__(self):
        self.sent, self.rows = {}, []

    def open_tracker(self, *_):
        return self

    def configure(self, table):
        pass

    def send(self, role, rows):
        self.sent[role] = rows[-1]["step"]
        self.rows += [(row["step"], row["scalars"]) for row in rows]


def test_each_step_is_sent_once_and_as_soon_as_a_checkpoint_has_it(tmp_path, monkeypatch):
    objects, record = tracked_run(tmp_path, WANDB)
    monkeypatch.setitem(sys.modules, "mqrl.tracking.wandb", tracker := Listener())
    monkeypatch.setattr("mqrl.tracking.loop.newest_state", lambda _: saved)
    saved = {"summary": {"state": "running", "revision": 1}, "charts": {"rows": rows([5, 6], 0.1)}}
    for number, steps in enumerate([[1, 2], [3, 4]]):
        write_events(objects, "learner", number, rows(steps, 0.1))
    sender = Sender("wandb", objects, record)
    assert (sender.catch_up(), sender.catch_up()) == (6, 0)

    # The learner goes back by a file, and a score comes for a step that training has passed.
    write_events(objects, "learner", 1, rows([3, 6, 7], 2))
    write_events(objects, "learner", 2, rows([8], 2))
    write_events(objects, "evaluator", 9, rows([2], 3, "eval/of_any_kind"))
    saved["charts"]["rows"] = rows([8, 9], 2)
    read, get = [], DirectoryStore.get
    monkeypatch.setattr(DirectoryStore, "get", lambda self, key: read.append(key) or get(self, key))
    assert Sender("wandb", objects, record).catch_up() == 4
    assert curves(tracker.rows) == {
        "episodes/return": [(step, 0.1 if step < 7 else 2) for step in range(1, 10)],
        "eval/of_any_kind": [(2, 3)],
    }
    assert sorted(int(key[-10:]) for key in read) == [1, 2, 9]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ('track.wandb={project="a", api_key="hunter2"}', "Set WANDB_API_KEY"),
        ('track.mlflow={experiment="a", uri="http://me:hunter2@127.0.0.1"}', "uri holds credentials"),
        ("track.wandb.project=team/docking", "track.wandb.entity"),
        ("track.wandb=true", "track.wandb.project is missing"),
        ("track.mlflow.experimnt=a", "Did you mean 'track.mlflow.experiment'"),
        ("track.wandb.project=docking", "pip install '.[wandb]'"),
    ],
)
def test_a_tracker_that_cannot_be_used_is_refused_before_anything_is_recorded(
    cli, monkeypatch, setting, complaint
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(mqrl.BadInput) as refusal:
        mqrl.train("CartPole-v1", steps=1, settings=parse_assignments([setting]), quiet=True)
    assert complaint in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
    assert not list(Path().glob("runs/*"))


def test_the_config_that_is_shared_has_no_credentials():
    kwargs = {"licence_key": "hunter2", "hosts": ["tcp://me:hunter2@sim:1"], "has_key": "yes", "token": 3}
    kwargs |= {"url": "https://sim/x?n=1&api_key=hunter2", "headers": {"Authorization": "a"}, "password": 12}
    shared = flatten(load_config("Own-v0", {**WANDB, "env.kwargs": kwargs}).shared_table()["env"]["kwargs"])
    assert [shared.pop(key) for key in ("headers.Authorization", "password")] == ["***"] * 2
    assert shared.pop("url") == "https://sim/x?n=1&api_key=***"
    assert shared == {"licence_key": "***", "hosts": ["tcp://***@sim:1"], "has_key": "yes", "token": 3}


def test_a_tracker_is_turned_off_by_a_word_and_its_config_is_read_back(cli):
    assert cli("init", "CartPole-v1", "--set", "track.wandb.project=2026").status == 0
    Path("again.toml").write_text(cli("config").out)
    assert load_config("again.toml", {}).track.wandb.project == "2026"
    assert load_config("again.toml", {"track.wandb": "none"}).track.names == []
    assert cli("init", "--set", "track.wandb=false").status == 0
    assert "has no tracker" in cli("track").err


@pytest.mark.slow
def test_wandb_online_resumes_one_run_from_where_its_server_has_it(shell):
    objects, _ = tracked_run(shell.folder / "runs", {**WANDB, "track.wandb.tags": ["first"], "seed": 7})
    with WandbImitation() as server:
        shell.env |= {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40}
        shell.env["HOME"] = str(shell.folder)
        for number, steps in enumerate([[10, 20], [30, 40]]):
            write_events(objects, "learner", number, rows(steps, number))
            write_events(objects, "evaluator", number, rows(steps[:1], 0.5, "eval/return"))
            assert "Sent 3 rows to wandb" in shell.run("track").out
    (run,) = server.runs.values()
    assert wandb_curves(map(json.loads, run["history"])) == charted(objects)
    assert (run["displayName"], run["tags"], json.loads(run["config"])["seed"]) == (
        "run",
        ["first"],
        {"value": 7},
    )
