"""What every release so far has stored or sent still opens, acts alike, and goes on."""

import json
import platform
import re
import runpy
import sys
import tomllib

import msgpack
import numpy as np
import pytest

from mqrl import Policy, load
from mqrl.config.tables import flatten
from mqrl.fleet.revising import revise
from mqrl.gateway.protocol import Observations, read_entry, read_request
from mqrl.run.actors import make_actor
from mqrl.run.catalog import RawRecord
from mqrl.run.configure import load_config
from mqrl.run.record import Record, open_run, record_of
from mqrl.run.stored.code import with_shipped_code
from mqrl.run.stored.events import read_events
from mqrl.run.stored.graphs import read_export
from mqrl.run.stored.start import starting_weights, with_inherited_scales
from mqrl.run.stored.versions import load_version
from mqrl.store import open_store
from mqrl.sweeps.stored import StoredSweep
from mqrl.tracking.loop import Sender
from mqrl.wire.segment import decode
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import load_tensors
from tests.release import recipes
from tests.release.commands import mqrl, mqrl_process
from tests.release.messages import restore_redis
from tests.release.networks import answers_of, filled
from tests.release.stored_runs import (
    RELEASES,
    RUNS,
    STORED,
    answers,
    archive_digest,
    as_stored,
    copy_store,
    digest,
    recorded,
)
from tests.release.tracked import dump_mlflow, restore_mlflow
from tests.support.parts import trainer_for
from tests.support.scheduling import slow_except
from tests.support.shell import CHECKOUT, balances

MORE_STEPS = 128
TESTED_APART = ("object", "tracked")

each_run = pytest.mark.parametrize(("release", "run"), RUNS)
each_release = pytest.mark.parametrize("release", RELEASES)
each_sweep = pytest.mark.parametrize("release", RELEASES[1:])


def each_with(run):
    return pytest.mark.parametrize("release", [release for release, own in RUNS if own == run])


@pytest.fixture
def store(release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return copy_store(release, tmp_path)


def has_all_of(now, then):
    """A later release may say more."""
    if isinstance(then, dict):
        return isinstance(now, dict) and all(key in now and has_all_of(now[key], then[key]) for key in then)
    if isinstance(then, list):
        return isinstance(now, list) and len(now) == len(then) and all(map(has_all_of, now, then))
    return now == then


def test_the_first_release_has_a_run_of_each_family():
    families = {
        "on-policy",
        "replay",
        "self-play",
        "image",
        "image-replay",
        "a3c",
        "ars",
        "maddpg",
        "alphazero",
    }
    assert {run for release, run in RUNS if release == RELEASES[0]} >= families


def test_the_newest_release_has_a_run_of_each_recipe_and_each_is_what_it_is_named_for():
    newest = {run: recorded(release, run) for release, run in RUNS if release == RELEASES[-1]}
    assert newest.keys() >= set(recipes.RUNS) - set(recipes.LARGE)
    config = {run: flatten(facts["config"]) for run, facts in newest.items()}
    assert [config[run]["algo.name"] for run in ("ppo", "dqn", "sac")] == ["ppo", "dqn", "sac"]
    assert config["sac"]["collector.vector"] == "process"
    assert config["hindsight"]["algo.hindsight"] is True
    assert config["object"]["env.target"].startswith("<")
    assert [newest[run]["status"]["demos"]["state"] for run in ("controller", "data-set")] == ["learned"] * 2
    assert open_run(open_store(STORED / RELEASES[-1]), "changed")[1].changes == 2


def test_both_projects_and_the_images_have_one_version():
    projects = [
        tomllib.loads((CHECKOUT / folder / "pyproject.toml").read_text()) for folder in (".", "light")
    ]
    tags = re.findall(r"newTag: ([\w.]+)", (CHECKOUT / "deploy" / "kustomization.yaml").read_text())
    version = projects[0]["project"]["version"]
    assert [projects[1]["project"]["version"], *tags] == [version] * 3


@each_run
def test_a_stored_run_shows_the_same_status_versions_config_and_charts(release, run, store):
    facts = recorded(release, run)
    if release == RELEASES[0]:  # which left `best_mean` null, unless the evaluator judged a target
        (facts["status"]["best_mean"],) = (
            v["score"] for v in facts["versions"]["versions"] if "best" in v["marks"]
        )
    for command in ("status", "versions", "config"):
        shown = as_stored(mqrl(command, "--run", run, "--store", store), store.parent)
        assert has_all_of(shown, facts[command]), (flatten(shown), flatten(facts[command]))
    objects, _ = open_run(open_store(store), run)
    assert any("eval/return" in row["scalars"] for row in read_events(objects, "evaluator"))


@each_run
def test_a_stored_policy_gives_the_same_actions_and_values(release, run, store):
    facts = recorded(release, run)
    assert facts["policies"]
    for then in facts["policies"]:
        now = answers(load(run, store, then["version"], then["policy"]), facts["questions"])
        assert now["number"] == then["number"]
        for key in ("actions", "values"):
            np.testing.assert_allclose(now[key], then[key], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("release", "run"),
    slow_except(
        [case for case in RUNS if case[1] not in TESTED_APART], (RELEASES[0], "replay"), ("0.2.0", "dqn")
    ),
)
def test_a_stored_run_is_evaluated_and_resumes_with_nothing_lost(release, run, store, capsys):
    facts, where = recorded(release, run), ("--run", run, "--store", store)
    before, config = facts["status"], facts["config"]
    score = mqrl_process("eval", *where)[0] if run == "shipped" else mqrl("eval", *where)  # it changes folder
    assert (score["version"], len(score["returns"])) == (before["version"], 2)

    roles_matter = run == "shipped" or config["collector"]["vector"] == "process"
    after = resumed(release, facts, where, capsys, apart=roles_matter)
    if before["replay"]:
        added = after["steps"]["consumed"] - before["steps"]["consumed"]
        grown = after["replay"]["replay_steps"] - before["replay"]["replay_steps"]
        assert grown > added if config["algo"].get("hindsight") else grown == added
    assert after["demos"] == before.get("demos")
    if before.get("curriculum"):
        assert (before["curriculum"]["stage"], after["curriculum"]["stage"]) == (2, 3)
    then = facts["versions"].get("changes", [])
    assert has_all_of(mqrl("versions", *where)["changes"][: len(then)], then)
    if before["league"]:
        assert after["league"]["champions"] >= before["league"]["champions"]
    if archived := facts["archive"]:
        now = archive_digest(store, run)
        assert now[: len(archived)] == archived
        assert len(now) > len(archived)


@pytest.mark.parametrize(("release", "run"), [("0.1.0", run) for run in ("image", "image-replay", "replay")])
def test_a_resumed_run_and_one_that_starts_from_it_keep_its_fixed_scales(release, run, store):
    objects, record = open_run(open_store(store), run)
    then, wanted = load_version(objects, "latest")[1], record.config
    trainer = trainer_for(wanted, record.spec)
    trainer.restore(load_tensors(objects.read(objects.bundles("checkpoints")[-1], "tensors")))
    saved = trainer.save()
    assert (saved["returns.peaks"].min(), saved["normalizer.least"]) == (1e38, 1e-8)
    assert all(image.scale for image in record.net_spec.images)

    given = {
        "env": wanted.table()["env"],
        "network.hidden": [8],
        "network.layer_norm": False,
        "algo.name": wanted.algo.name,
        "start.run": run,
    }
    given |= {"algo.atoms": 5} if run == "image-replay" else {}
    new = with_inherited_scales(
        objects.store, Record.first(load_config(wanted.env.target, given), record.spec)
    )
    trainer = trainer_for(new.config, new.spec)
    trainer.load_weights(load_tensors(starting_weights(objects.store, new)[1]["weights"]))
    questions, parts = recorded(release, run)["questions"], trainer.weights()
    now = answers(Policy(new, 0, parts["acting"] | parts["rest"]), questions)
    assert now == answers(Policy(record, 0, then), questions)


@each_run
def test_a_run_that_starts_from_a_stored_one_needs_no_word_of_its_algorithm_or_its_network(
    release, run, store
):
    objects, source = open_run(open_store(store), run)
    then = with_shipped_code(objects, source).config.table()
    given = {"env": then["env"], "start.run": run, "selfplay.enabled": then["selfplay"]["enabled"]}
    for name, own in then["policies"].items():
        given[f"policies.{name}"] = {"agents": own["agents"], "separate": own["separate"]}
    config = revise(then["env"]["target"], given, None, store=objects.store).config
    new = with_inherited_scales(objects.store, Record.first(config, source.spec))
    assert config.algo.name == source.config.algo.name
    weights = load_tensors(starting_weights(objects.store, new)[1]["weights"])
    assert digest(weights) == digest(load_version(objects, "latest")[1])


@each_release
def test_a_run_resumes_on_the_redis_that_a_release_left(release, store, redis_server, capsys):
    restore_redis(redis_server.client(), (store / "on-policy.redis.msgpack").read_bytes())
    where = ("--run", "on-policy", "--store", store, "--redis", redis_server.url)
    before = (facts := recorded(release, "on-policy"))["status"]
    shown = mqrl("status", *where)
    assert shown["stale_segments"] is not None  # which only Redis knows
    assert (shown["version"], shown["steps"]) == (before["version"], before["steps"])
    resumed(release, facts, where, capsys)


@each_with("object")
def test_the_script_of_a_stored_run_resumes_it_as_the_same_task(release, store, monkeypatch, capsys):
    facts = recorded(release, "object")
    before = facts["status"]
    monkeypatch.chdir(store.with_name("project"))
    monkeypatch.setattr(
        sys, "argv", ["script.py", str(store), str(before["steps"]["consumed"] + MORE_STEPS), "debug"]
    )
    runpy.run_path("script.py", run_name="__main__")
    log = capsys.readouterr().err
    if facts["python"] != list(platform.python_version_tuple()[:2]):  # a fingerprint is of the byte code
        log = log.replace("The task has changed", "")
    require_resumed(before, mqrl("status", "--run", "object", "--store", store), log)


@pytest.mark.slow
@each_with("tracked")
def test_a_stored_run_goes_on_in_the_same_run_of_its_tracker(release, store):
    then, database = recorded(release, "tracked")["mlflow"], store.with_name("mlflow.db")
    restore_mlflow(database, then)
    objects, record = open_run(open_store(store), "tracked")
    sender = Sender("mlflow", objects, record)
    assert sender.catch_up() == 0
    sender.close()
    assert then["steps"]
    assert dump_mlflow(database) == then


@each_sweep
def test_a_stored_sweep_lists_the_same_trials(release, store):
    assert has_all_of(mqrl("runs", "--run", "sweep", "--store", store), recorded(release, "sweep")["runs"])


@pytest.mark.slow
@each_sweep
def test_a_stored_sweep_keeps_its_results_and_finishes_its_open_trial(release, store):
    then = recorded(release, "sweep")["outcome"]["trials"]
    settings = StoredSweep.open(open_store(store), "sweep").settings(2)
    *old, new = mqrl("sweep", store.with_name("project") / "sweep.toml", "--store", store)["trials"]
    assert has_all_of(old, then)
    assert (new["run"], new["settings"], new["state"]) == ("sweep-2", settings, "finished")


def resumed(release, facts, where, capsys, *, apart=False):
    """Returns the status afterwards. Most of a resume's cost is importing torch, which `--debug` spares."""
    more = (*where, "--steps", facts["status"]["steps"]["consumed"] + MORE_STEPS)
    if release == RELEASES[0]:  # whose manual has every `train` name its target
        after, log = mqrl_process("train", facts["config"]["env"]["target"], *more)
    elif apart:
        after, log = mqrl_process("train", *more)
    else:
        after, log = mqrl("train", *more, "--debug"), capsys.readouterr().err
    require_resumed(facts["status"], after, log)
    return after


def require_resumed(before, after, log):
    assert f"Resuming at update {before['updates']:,}," in log
    assert "damaged" not in log
    assert "The task has changed" not in log
    assert after["updates"] > before["updates"]
    assert after["version"] > before["version"]
    assert after["steps"]["consumed"] >= before["steps"]["consumed"] + MORE_STEPS
    assert (after["steps"]["lost"], after["steps"]["quarantined"]) == (0, 0)
    assert balances(after)


@each_release
def test_a_stored_graph_acts_as_the_weights_do(release, store):
    objects, record = open_run(open_store(store), "on-policy")
    assert record.config.collector.backend == "onnx"
    assert read_export(objects, record, 0).act.fed
    actor = make_actor(record, np.random.default_rng(0), objects)
    actor.load(load_version(objects, "latest")[1])
    facts, state, actions = recorded(release, "on-policy"), actor.blank_state(1), []
    for question in facts["questions"]:
        decision = actor.act([np.float32([question["obs"]])], None, state, deterministic=True)
        state = decision.state
        actions.append(int(decision.action[0][0]))
    assert actions == facts["policies"][0]["actions"]


@each_release
def test_the_weights_of_every_other_network_act_alike_and_its_checkpoint_restores(release):
    for name, facts in recorded(release, "networks").items():
        record = record_of(RawRecord("0", 1, **facts["record"]))
        now = answers_of(record, filled(facts["version"]))
        np.testing.assert_allclose(now, facts["answers"], rtol=1e-3, atol=1e-4, err_msg=name)
        trainer, saved = trainer_for(record.config, record.spec), filled(facts["checkpoint"])
        trainer.restore(saved)
        np.testing.assert_array_equal(trainer.weights()["acting"]["policy.bias"], saved["policy.bias"])


@each_release
def test_each_kind_of_sent_segment_reads_the_same_and_is_accepted(release):
    for name, facts in recorded(release, "sent").items():
        segment = decode((STORED / release / "sent" / f"{name}.msgpack").read_bytes())
        assert (segment.version, segment.slot, digest(segment.arrays)) == (7, 1, facts["digest"]), name
        if facts["record"]:
            record_of(RawRecord("0", 1, **facts["record"])).schema.check(segment.arrays, facts["steps"])


@each_release
def test_a_gateway_understands_what_a_released_client_sends(release):
    spaces = json.loads((STORED / release / "sent.json").read_text())["trajectory"]["record"]["spaces"]
    observations = Observations(EnvSpec.from_json(spaces))
    requests = msgpack.unpackb((STORED / release / "sent" / "gateway.msgpack").read_bytes())
    opened, stepped, closed = (read_entry(read_request(sent, 1).envs[0], observations) for sent in requests)
    assert (np.frombuffer(opened.obs, np.float32).tolist(), opened.train) == ([0, 0.5, 0, -0.5], True)
    assert (stepped.episode, stepped.reward, stepped.info, stepped.end) == (5, 1.0, {"height": 2}, None)
    assert (closed.episode, closed.reward, closed.end) == (5, -1, "truncated")
