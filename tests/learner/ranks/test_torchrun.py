"""The real command under the real torchrun, with collectors beside it."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

import mqrl
from mqrl.run.stored.checkpoints import newest_checkpoint
from mqrl.run.stored.epochs import Epoch, current_epoch
from mqrl.store.layout import Bundle
from tests.learner.ranks.isolated import isolated
from tests.support.scraping import get, scrape
from tests.support.servers import free_port
from tests.support.shell import CHECKOUT, NO_EVALUATOR, balances, mean_cartpole_return, settings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def torchrun(shell, *words, ranks=2, options=()):
    options = ("--nproc-per-node", ranks, "--max-restarts", 100, *options)
    launcher = isolated("torchrun", *options, "-m", "--", "mqrl")
    return shell.spawn(*launcher, *words, PYTHONPATH=str(CHECKOUT))


def rank_of(group, number):
    for process in psutil.Process(group.process.pid).children():
        with suppress(psutil.Error):
            if process.environ().get("RANK") == str(number):
                return process
    raise AssertionError(f"There is no rank {number}:\n{group.err}")


def trains_as(shell, group, life):
    """Waits until the group has made its trainers so many times, and then trains."""
    group.until(lambda: group.err.count("Training with 2 ranks on gloo.") == life, f"life {life}")
    shell.trains(group, updates=3)


def assert_each_step_counts_once(shell):
    status = shell.status()
    steps = status["steps"]
    assert balances(status)
    assert steps["lost"] == steps["quarantined"] == 0
    segments = list(mqrl.read_archive("cartpole", store=shell.folder / "runs"))
    assert len({tuple(segment["stream"]) for segment in segments}) == len(segments)
    assert sum(segment["valid"].sum() for segment in segments) == steps["consumed"]
    objects, _, _ = shell.open()
    saved = newest_checkpoint(objects, current_epoch(objects))[0].tensors
    assert saved["normalizer.count"] == steps["consumed"]  # which the ranks counted themselves
    return status, saved


@pytest.mark.parametrize(("algo", "victim"), [("ppo", 0), ("dqn", 1)])
def test_two_ranks_solve_cartpole_though_one_is_killed(shell, algo, victim):
    recorded = settings("archive.enabled=true", "checkpoint.every_s=0.2")
    init = ("init", "CartPole-v1", "--run", "cartpole", "--algo", algo, *recorded)
    shell.run(*init)
    group, collector = torchrun(shell, "learner", "--run", "cartpole", "--json"), shell.start("collector")
    objects = shell.open()[0]
    group.until(lambda: objects.bundles("checkpoints") and shell.status()["updates"] >= 10, "a checkpoint")
    rank_of(group, victim).kill()
    shell.run(*init, "--target-return", 475, "--minutes", 5)  # only now, or the run could end before the kill
    if algo == "dqn":
        shell.start("evaluator")

    assert group.ends(timeout_s=330).json["state"] == "finished"
    collector.ends()
    assert group.err.count("Training with 2 ranks on gloo.") >= 2
    assert "Resuming at update" in group.err
    status, saved = assert_each_step_counts_once(shell)
    if algo == "dqn":
        policy = mqrl.load("cartpole", store=shell.folder / "runs", version="best")
        assert status["best_mean"] >= 475
        assert mean_cartpole_return(policy) > 300
        assert abs(saved["replay.head"] - saved["replay.shard.1.head"]) < 200 < saved["replay.head"]
    else:
        assert status["return_mean"] >= 475
    shell.falls_silent()


def test_a_run_goes_from_one_learner_to_two_ranks_and_back_with_its_whole_replay(shell):
    slow = settings("archive.enabled=true", "algo.samples_per_step=1", "algo.replay_steps=2_000_000")
    words = ("CartPole-v1", "--run", "cartpole", "--algo", "dqn", *slow, *NO_EVALUATOR, "--collectors", 1)
    shell.run("train", *words, "--steps", 2000)
    shell.run("init", *words)
    group, collector = torchrun(shell, "learner"), shell.start("collector")
    trains_as(shell, group, 1)

    shell.run("init", *words, *settings("algo.lr=5e-4"))
    trains_as(shell, group, 2)
    saves = group.err.count("Saved at update")
    os.kill(group.process.pid, signal.SIGTERM)
    group.ends(status=1)
    collector.stop()
    assert group.err.count("Saved at update") == saves + 1
    assert "Lost touch" not in group.err
    before, saved = assert_each_step_counts_once(shell)
    assert "replay.shard.1.head" in saved

    shell.run("train", *words, "--steps", before["steps"]["consumed"] + 500)
    after, saved = assert_each_step_counts_once(shell)
    assert "replay.shard.1.head" not in saved
    for status in (before, after):
        assert status["replay"]["replay_steps"] == status["steps"]["consumed"]


def test_a_batch_that_does_not_divide_is_refused_once_and_not_restarted(shell):
    shell.run("init", "CartPole-v1", *settings("algo.batch_steps=1536", "collector.segment_steps=16"))
    refused = torchrun(shell, "learner").ends(status=1)
    assert refused.err.count("error: A batch of 1,536 steps does not divide among 2 ranks") == 1
    assert "Set algo.batch_steps to 1024 or 2048" in refused.err
    shell.falls_silent()


def test_a_taken_http_port_is_refused_once_and_not_restarted(shell):
    shell.run("init", "CartPole-v1")
    port = 29500  # where torchrun's own store listens, in a network that has nothing else
    refused = torchrun(shell, "learner", "--http", port, options=("--master-port", port)).ends(status=1)
    assert refused.err.count(f"error: Cannot serve HTTP at {port}: Address already in use") == 1
    shell.falls_silent()


def test_a_failure_that_would_end_a_supervisor_ends_torchrun_too(shell):
    shell.run("init", "CartPole-v1")
    objects, parts = shell.open()[0], {"tensors": b"rot", "state": b"{}"}
    Epoch(1, 1000, None).write(objects)
    objects.write(Bundle.of("checkpoints", 1, 1, parts), {"tensors": b"", "state": b""})
    failed = torchrun(shell, "learner").ends(status=1)
    assert failed.err.count("error: Every checkpoint of") == 1
    shell.falls_silent()


def test_rank_0_serves_http_and_waits_out_an_outage_at_its_start(shell, redis_server):
    """Alone and with only torchrun's variables, as nothing here can reach into torchrun's own network."""
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}
    shell.run("init", "CartPole-v1")
    url = f"http://127.0.0.1:{(port := free_port())}"
    redis_server.kill()
    words = ("learner", "--http", port, "--redis", redis_server.url)
    rank = shell.start(*words, TORCHELASTIC_RESTART_COUNT="3", **variables)
    rank.says("Retrying")
    assert (get(f"{url}/healthz")[0], get(f"{url}/readyz")[0]) == (200, 503)
    redis_server.restart(keep_data=False)
    rank.until(lambda: scrape(url).get("mqrl_leading"), "leading")
    seen = scrape(url)
    assert (seen["mqrl_updates"], seen["mqrl_restarts_total"]) == (0, {"learner": 3})
    assert get(f"{url}/healthz")[0] == get(f"{url}/readyz")[0] == 200
    rank.process.terminate()
    rank.ends(128 + signal.SIGTERM)
    shell.falls_silent()
