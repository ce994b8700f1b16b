"""What every release so far has stored or sent still opens, acts alike, and goes on."""

import json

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
from mqrl.run.stored.events import read_events
from mqrl.run.stored.graphs import read_export
from mqrl.run.stored.start import starting_weights, with_inherited_scales
from mqrl.run.stored.versions import load_version
from mqrl.store import open_store
from mqrl.wire.segment import decode
from mqrl.wire.spaces import EnvSpec
from mqrl.wire.tensors import load_tensors
from tests.release.commands import mqrl, mqrl_process
from tests.release.messages import restore_redis
from tests.release.networks import answers_of, filled
from tests.release.stored_runs import (
    RELEASES,
    RUNS,
    STORED,
    answers,
    archive_digest,
    copy_store,
    digest,
    recorded,
)
from tests.support.parts import trainer_for
from tests.support.scheduling import slow_except
from tests.support.shell import balances

each_run = pytest.mark.parametrize(("release", "run"), RUNS)
each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def store(release, tmp_path):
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


@each_run
def test_a_stored_run_shows_the_same_status_versions_config_and_charts(release, run, store):
    facts = recorded(release, run)
    # The first release left `best_mean` null, unless the evaluator judged a target.
    (facts["status"]["best_mean"],) = (
        v["score"] for v in facts["versions"]["versions"] if "best" in v["marks"]
    )
    for command in ("status", "versions", "config"):
        shown = mqrl(command, "--run", run, "--store", store)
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


@pytest.mark.parametrize(("release", "run"), slow_except(RUNS, (RELEASES[0], "replay")))
def test_a_stored_run_is_evaluated_and_resumes_with_nothing_lost(release, run, store):
    facts, where = recorded(release, run), ("--run", run, "--store", store)
    before = facts["status"]
    score = mqrl("eval", *where)
    assert (score["version"], len(score["returns"])) == (before["version"], 2)

    after, log = mqrl_process("train", facts["config"]["env"]["target"], *where, "--steps", 640)
    require_resumed(before, after, log)
    if before["replay"]:
        added = after["steps"]["consumed"] - before["steps"]["consumed"]
        assert after["replay"]["replay_steps"] == before["replay"]["replay_steps"] + added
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
    then = source.config.table()
    given = {"env": then["env"], "start.run": run, "selfplay.enabled": then["selfplay"]["enabled"]}
    for name, own in then["policies"].items():
        given[f"policies.{name}"] = {"agents": own["agents"], "separate": own["separate"]}
    config = revise(then["env"]["target"], given, None, store=objects.store).config
    new = with_inherited_scales(objects.store, Record.first(config, source.spec))
    assert config.algo.name == source.config.algo.name
    weights = load_tensors(starting_weights(objects.store, new)[1]["weights"])
    assert digest(weights) == digest(load_version(objects, "latest")[1])


@each_release
def test_a_run_resumes_on_the_redis_that_a_release_left(release, store, redis_server):
    restore_redis(redis_server.client(), (store / "on-policy.redis.msgpack").read_bytes())
    where = ("--run", "on-policy", "--store", store, "--redis", redis_server.url)
    before = recorded(release, "on-policy")["status"]
    shown = mqrl("status", *where)
    assert shown["stale_segments"] is not None  # which only Redis knows
    assert (shown["version"], shown["steps"]) == (before["version"], before["steps"])
    require_resumed(before, *mqrl_process("train", "CartPole-v1", *where, "--steps", 640))


def require_resumed(before, after, log):
    assert f"Resuming at update {before['updates']:,}," in log
    assert "damaged" not in log
    assert after["updates"] > before["updates"]
    assert after["version"] > before["version"]
    assert after["steps"]["consumed"] >= 640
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
