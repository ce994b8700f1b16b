"""Where copies live, how many a collector gets, and how a large fleet shares the credits."""

import pytest

from mqrl.errors import BadInput
from mqrl.fleet.task import with_choices
from mqrl.run.actors import scoring_copies
from mqrl.run.configure import load_config, stored_config
from mqrl.run.record import Record
from mqrl.training.host import usable_cores
from tests.support.probing import cartpole_probed, probed


def arranged(step_s, load, settings=None, **found):
    config = load_config("own:Env", {"algo.name": "ppo", **(settings or {})})
    answer = cartpole_probed() | {
        "steps": 9,
        "vectorized": False,
        "step_s": [step_s, 0],
        "usual_step_s": [step_s, 0],
    }
    answer |= {"load": load, "fit_in_memory": 1000, "takes_index": False, "envs": config.collector.envs}
    given = [key.removeprefix("collector.") for key in settings or ()]
    return Record.first(*with_choices(config, answer | found, given))


@pytest.mark.parametrize(
    ("step_s", "load", "settings", "found", "chosen"),
    [
        (1e-4, 1.0, {}, {}, ("auto", 16)),
        (0.05, 0.01, {}, {}, ("process", 32)),
        (0.004, 0.05, {}, {}, ("process", 16)),
        (0.05, 0.2, {}, {}, ("process", 4)),
        (0.05, 0.97, {}, {}, ("process", 1)),
        (0.05, 3.0, {}, {}, ("process", 1)),
        (0.05, 0.01, {}, {"fit_in_memory": 3}, ("process", 2)),
        (0.05, 0.97, {"collector.envs": 6}, {}, ("process", 6)),
        (0.05, 0.01, {"collector.vector": "python"}, {}, ("python", 16)),
        (0.05, 0.01, {"collector.vector": "process"}, {"vectorized": True}, ("auto", 16)),
        (0.05, 0.01, {"autoscale.max_copies": 10}, {}, ("process", 8)),
        (1e-4, 1.0, {"autoscale.max_copies": 30}, {}, ("auto", 11)),
        (0.02, 0.01, {"algo.name": "sac"}, {}, ("process", 4)),
    ],
)
def test_a_collector_gets_the_copies_that_a_core_the_memory_and_the_cap_allow(
    step_s, load, settings, found, chosen
):
    collector = arranged(step_s, load, settings, **found).config.collector
    assert (collector.vector, collector.envs) == chosen


@pytest.mark.parametrize(
    ("work", "low", "high"), [("sleeps", 0, 0.3), ("burns", 0.6, 1.5), ("delegates", 0.6, 1.5)]
)
def test_the_probe_tells_a_step_that_waits_from_one_that_computes_also_in_another_program(work, low, high):
    assert (
        low
        <= probed("tests.support.paced_envs:Worker", {"collector.vector": "process"}, work=work)["load"]
        <= high
    )


@pytest.mark.parametrize("cap", [2, 5, 17, 100, 1000])
def test_collectors_and_the_evaluator_together_keep_within_the_cap_on_copies(cap):
    record = arranged(0.05, 0.01, {"autoscale.max_copies": cap})
    copies = record.config.most_collectors[0] * record.config.collector.envs + scoring_copies(
        record, 10, capped=True
    )
    assert 0.8 * min(cap, 512) <= copies <= cap


def test_a_cap_that_one_collector_would_break_is_refused():
    with pytest.raises(BadInput, match="leaves 6 copies to collect, and one collector has 8"):
        arranged(0.05, 0.01, {"autoscale.max_copies": 8, "collector.envs": 8})
    with pytest.raises(BadInput, match="leaves the evaluator none"):
        arranged(0.05, 0.01, {"autoscale.max_copies": 1})


def test_scoring_takes_a_copy_for_each_episode_or_each_core_but_no_index_of_another_worker():
    assert scoring_copies(arranged(0.01, 0.01), 20, capped=False) == 20
    assert scoring_copies(arranged(0.05, 1.0), 100, capped=False) == min(usable_cores(), 32)
    assert scoring_copies(arranged(0.01, 0.01, takes_index=True), 20, capped=False) == 16


@pytest.mark.parametrize("algo", ["ppo", "impala", "a3c", "dqn", "sac"])
@pytest.mark.parametrize("load", [0.01, 1.0])
def test_by_default_512_copies_get_credit_at_once_with_the_same_batch(algo, load):
    config = arranged(0.5, load, {"algo.name": algo}).config
    fleet = 512 // config.collector.envs
    assert config.batch_size == load_config("own:Env", {"algo.name": algo}).batch_size
    assert config.segment_steps_in(1) == config.collector.segment_steps
    assert min(config.most_collectors[0], config.useful_collectors) >= fleet
    in_play = (fleet - 1) * config.collector.envs * config.segment_steps_in(fleet)
    assert in_play < (config.furthest_ahead + 1) * config.batch_size


def test_a_run_of_the_first_release_keeps_its_segments_whole():
    table = load_config("own:Env", {"algo.name": "dqn"}).table()
    del table["collector"]["min_segment_steps"]
    config = stored_config(table)
    assert (config.segment_steps_in(100), config.furthest_ahead) == (16, config.run_ahead)
