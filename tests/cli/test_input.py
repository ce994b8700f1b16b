"""`init`, `config` and `status`, and what bad input gets. In this process wherever that shows the same."""

import json
import re
import sys
import tomllib
from types import SimpleNamespace

import pytest

from mqrl.cli import main
from tests.support import runs
from tests.support.servers import HOST, RedisServer, free_port
from tests.support.shell import MQRL, SIMULATOR, settings


@pytest.fixture
def mqrl(shell, monkeypatch, capsys):
    monkeypatch.chdir(shell.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, value in shell.env.items():
        monkeypatch.setenv(name, value)

    def call(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["mqrl", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        assert ending.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return call


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("train CartPole-v1 --algo impla", "Did you mean 'impala'?"),
        ("train CartPole-v1 --set algo.gama=0.9", "Did you mean 'algo.gamma'?"),
        ("train CartPole-v1 --algo impala --set algo.clip=0.1", "algo.clip"),
        ("train CartPole-v1 --set algo.lr", "KEY=VALUE"),
        ("train CartPole-v1 --steps many", "stop.steps"),
        ("train CartPole-v1 --minutes -1", "stop.minutes"),
        ("train CartPole-v1 --collectors 0", "collector.count"),
        ("train CartPole-v1 --stepz 5", "--steps"),
        ("train CartPole-v1 --run a/b", "cannot name a run"),
        ("train CartPole-v1 --run \x1b[2J", "cannot name a run"),
        ("train CartPole-v1 --redis localhost:6379", "Write redis://HOST:PORT"),
        ("train CartPole-v1 --store s3://bucket/runs", "Give --redis"),
        ("train envs/\x1b[2J.py:make", "Looked for {home}/envs/\\x1b[2J.py"),
        ("train absent.toml", "absent.toml"),
        ("init absent.module:make", "Looked in {home} and the installed packages"),
        ("config CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("config --seed 1", "need a TARGET"),
        ("collector --count some", "a whole number or auto"),
        ("collector --count 0", "from 1 to 4096"),
        ("scale many", "a whole number or auto"),
        ("scale 2.5", "a whole number or auto"),
        ("scale 5000", "from 0 to 4096"),
        ("train CartPole-v1 --set autoscale.min=40 --set autoscale.max=32", "min = 40 is above max = 32"),
        ("learner", "holds no run"),
        ("status", "holds no run"),
    ],
)
def test_bad_input_exits_2_with_its_fix_before_anything_is_written(mqrl, shell, words, message):
    refused = mqrl(*words.split(), "--json", status=2)
    assert message.format(home=shell.folder) in re.sub(r"\x1b\[[\d;]*m", "", refused.err)
    assert "Traceback" not in refused.err
    assert "\x1b[2J" not in refused.err
    assert (refused.out, list(shell.folder.iterdir()), shell.processes()) == ("", [], [])


def test_an_unreachable_redis_is_named_with_its_fix_and_without_its_password(mqrl, shell):
    address = f"{HOST}:{free_port()}"
    error = mqrl("train", "CartPole-v1", "--redis", f"redis://me:swordfish@{address}", status=1).err
    assert f"Cannot use Redis at redis://{address}" in error
    assert "Check that it is running" in error
    assert "swordfish" not in error
    assert list(shell.folder.iterdir()) == []


def test_a_wrong_redis_password_is_named_but_not_shown(mqrl, tmp_path):
    with RedisServer(tmp_path, args=["--requirepass", "right"]) as server:
        error = mqrl("collector", "--redis", f"redis://:swordfish@{HOST}:{server.port}", status=1).err
    assert "Check the user and password" in error
    assert "swordfish" not in error


def test_an_unreachable_bucket_is_named_with_its_fix_and_without_its_secret(mqrl, redis_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:swordfish@{HOST}:{free_port()}")
    error = mqrl("train", "CartPole-v1", "--redis", redis_url, "--store", "s3://bucket/runs", status=1).err
    assert "s3://bucket/runs" in error
    assert "AWS_ENDPOINT_URL" in error
    assert "swordfish" not in error
    assert "testing-secret" not in error


def test_init_records_a_run_in_a_store_however_that_is_spelt(mqrl, shell, monkeypatch):
    monkeypatch.setenv("HOME", str(shell.folder))
    created = json.loads(mqrl("init", SIMULATOR, "--store", "~/my runs/", "--json").out)
    assert (created["run"], created["state"], created["return_mean"]) == ("simulator", "created", None)
    assert {created["version"], created["updates"], created["episodes"], *created["steps"].values()} == {0}
    assert shell.processes() == []
    assert [path.name for path in shell.folder.iterdir()] == ["my runs"]
    for store in ("my runs", f"{shell.folder}/my runs//"):
        assert json.loads(mqrl("status", "--store", store, "--json").out) == created
    monkeypatch.setenv("MQRL_STORE", "~/my runs")
    assert re.match(r"run +simulator: created, ppo on ", mqrl("status").out)
    assert "Did you mean 'simulator'?" in mqrl("status", "--run", "simulatr", status=2).err


def test_a_resume_lists_what_changes_and_refuses_what_cannot(mqrl):
    mqrl("init", SIMULATOR, "--run", "mine", *settings("algo.gamma=0.9", "algo.lr=1e-3"))
    changed = mqrl("init", SIMULATOR, "--run", "mine", *settings("algo.lr=3e-4"))
    assert changed.err == "Settings changed for this run:\n  algo.lr: 0.001 -> 0.0003\n"
    before = mqrl("config").out
    assert (tomllib.loads(before)["algo"]["gamma"], tomllib.loads(before)["algo"]["lr"]) == (0.9, 3e-4)
    for words, named in [
        ([SIMULATOR, *settings("network.hidden=[8]")], "network.hidden: [64, 64] -> [8]"),
        ([SIMULATOR, "--algo", "impala"], "algo.name: 'ppo' -> 'impala'"),
        (["CartPole-v1"], "env.target"),
    ]:
        assert named in mqrl("train", *words, "--run", "mine", status=2).err
    assert mqrl("config").out == before


@pytest.mark.parametrize(
    "words",
    [
        ["CartPole-v1"],
        ["CartPole-v1", "--algo", "IMPALA", "--collectors", "auto", "--steps", "1e6", "--minutes", "1.5"],
        ["CartPole-v1", "--steps", "1_000", *settings("algo.lr={kind='linear', start=1e-3, end=0}")],
        ["ALE/Pong-v5", *settings("algo.clip_rewards=none", "staleness.max_age_s=none")],
        [SIMULATOR, *settings("env.kwargs.gravity=9.8", "env.wrappers=['FlattenObservation']")],
        [SIMULATOR, *settings(r'env.kwargs.gravity="é\u001b\u009b\u202e"')],
    ],
)
def test_the_toml_of_config_gives_the_same_config(mqrl, shell, words):
    (shell.folder / "run.toml").write_text(mqrl("config", *words).out)
    assert json.loads(mqrl("config", "run.toml", "--json").out) == json.loads(
        mqrl("config", *words, "--json").out
    )


def test_a_run_from_the_toml_of_config_has_that_config_and_looking_imports_no_torch(mqrl, shell):
    toml = mqrl("config", "CartPole-v1", "--seed", 7).out
    (shell.folder / "run.toml").write_text(toml)
    mqrl("init", "run.toml")
    config, status = (shell.spawn(sys.executable, "-X", "importtime", MQRL, w) for w in ("config", "status"))
    assert config.ends().out == toml
    for command in (config, status.ends()):
        assert re.search(r"\| +mqrl.cli.(status|config)$", command.err, re.MULTILINE)
        assert not re.search(r"\| +torch$", command.err, re.MULTILINE)


def test_what_a_users_file_prints_on_import_stays_out_of_the_json(tmp_path, capsys):
    (tmp_path / "noisy.py").write_text("print('hello')\nclass Encoder: ...\n")
    encoder = f"network.encoder={tmp_path}/noisy.py:Encoder"
    ended = runs.command(capsys, "config", "CartPole-v1", "--algo", "ppo", "--set", encoder, "--json")
    assert (ended.json["env"]["target"], ended.err) == ("CartPole-v1", "hello\n")


def test_scale_is_kept_with_a_run_that_is_not_live_and_refused_in_lockstep(mqrl):
    def scale(*words):
        shown = json.loads(mqrl("scale", *words, "--json").out)
        return shown["collectors"], shown["override"]

    mqrl("init", SIMULATOR)
    assert scale() == (None, None)
    assert scale(" 12 ") == scale() == (12, 12)
    assert scale("AUTO") == scale() == (None, None)
    mqrl("init", SIMULATOR, "--run", "exact", "--collectors", 2, *settings("staleness.lockstep=true"))
    assert "fixed slots" in mqrl("scale", 3, "--run", "exact", status=2).err
    assert scale("--run", "exact") == (2, None)
