import re

import pytest

from mqrl.errors import BadInput
from mqrl.fleet.torchrun import RankInfo, rank_info
from mqrl.learner.ranks.division import make_rank_trainer, require_divisible
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.training.replay.buffer import estimated_bytes
from tests.support.shell import CHECKOUT
from tests.support.small_runs import small_run


def check(ranks, algo="ppo", **settings):
    overrides = {"algo.name": algo, **{key.replace("__", "."): value for key, value in settings.items()}}
    config = load_config("CartPole-v1", overrides)
    require_divisible(Record.first(config, small_run("CartPole-v1").record.spec), ranks)


@pytest.mark.parametrize("algo", ["ppo", "impala", "dqn", "rainbow"])
def test_the_cartpole_presets_divide_between_two_ranks(algo):
    check(2, algo)
    with pytest.raises(BadInput, match="does not divide among 3 ranks"):
        check(3, algo)


@pytest.mark.parametrize(
    ("ranks", "algo", "settings", "offers"),
    [
        (3, "ppo", {"algo__batch_steps": 2048, "collector__segment_steps": 16}, 2),
        (4, "impala", {"algo__batch_steps": 1024, "collector__segment_steps": 32}, 2),
        (2, "ppo", {"algo__batch_steps": 100, "collector__segment_steps": 32}, 1),
        (2, "ppo", {"staleness__lockstep": True, "collector__count": 3}, 2),
        (3, "dqn", {"algo__minibatch_size": 64}, 2),
        (8, "dqn", {"algo__replay_steps": 2000}, 1),
    ],
)
def test_every_value_that_a_refusal_offers_divides(ranks, algo, settings, offers):
    with pytest.raises(BadInput, match=f"{ranks} ranks") as refusal:
        check(ranks, algo, **settings)
    offered = [
        {key.replace(".", "__"): int(value)}
        for key, *values in re.findall(r"(\w+\.\w+) to (\d+)(?: or (\d+))?", str(refusal.value))
        for value in filter(None, values)
    ]
    assert len(offered) == offers
    for change in offered:
        check(ranks, algo, **settings | change)


@pytest.mark.parametrize(
    "algo", ["a3c", "ars", f"{CHECKOUT / 'examples' / 'a2c.py'}:A2c"], ids=lambda n: n[-3:]
)
def test_an_algorithm_that_is_not_known_to_divide_is_refused_by_name(algo):
    with pytest.raises(BadInput, match=f"{algo[-3:]} cannot be trained by several ranks; ppo, impala"):
        check(2, algo)


def test_a_command_that_only_inherits_a_ranks_variables_keeps_its_exit_status(shell):
    inherited = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
    refused = shell.run("train", "CartPole-v1", "--algo", "pop", status=2, MASTER_PORT="1", **inherited)
    assert "Did you mean 'ppo'?" in refused.err


def test_the_shards_of_one_host_must_fit_its_memory_together(monkeypatch):
    run = small_run("CartPole-v1", "dqn", algo__replay_steps=100_000)
    record, whole = run.record, estimated_bytes(run.record.net_spec, run.config.replay)
    monkeypatch.setattr("mqrl.training.host.memory_bytes", lambda: 0.6 * whole)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert make_rank_trainer(record, 4).replay.rows == run.trainer.replay.rows // 4
    with pytest.raises(BadInput, match="A replay of 100,000 steps"):
        make_rank_trainer(record, 2)


def test_a_process_is_a_rank_only_with_all_of_torchruns_variables(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert rank_info() is None
    given = {"MASTER_ADDR": "localhost", "MASTER_PORT": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert rank_info() == RankInfo(rank=2, size=4, first_on_host=True, one_host=False)
    monkeypatch.setenv("RANK", "4")
    with pytest.raises(BadInput, match="RANK=4 and WORLD_SIZE=4 name no rank"):
        rank_info()
