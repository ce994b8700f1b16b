"""Which config comes next, which is pruned, and which wins."""

import itertools
import math
from statistics import median

import pytest

from mqrl.sweeps.search import is_behind, propose
from mqrl.sweeps.stored import Result, StoredSweep
from tests.support.sweeps import add_config, stored_sweep


def test_a_grid_has_each_config_once_in_whichever_order_they_are_drawn(tmp_path):
    space = {"a": {"low": 1, "high": 3, "log": False}, "b": {"choices": [[64, 64], {"kind": "x"}]}}
    sweep = stored_sweep(tmp_path, space, method="grid")
    backwards = [propose(sweep, config, 6) for config in reversed(range(6))]
    for config in range(6):
        add_config(sweep, propose(sweep, config, 6), 1.0)
    assert list(sweep.configs.values()) == backwards[::-1]
    wanted = itertools.product([1, 2, 3], space["b"]["choices"])
    assert sorted(str(tuple(own.values())) for own in backwards) == sorted(map(str, wanted))


def test_random_search_follows_from_the_seed_and_repeats_no_config_while_others_are_left(tmp_path):
    first, same, other = (stored_sweep(tmp_path / str(n), seed=seed) for n, seed in enumerate((5, 5, 6)))
    add_config(same, {"algo.lr": 0.05}, 1.0)
    assert propose(first, 1, 9) == propose(same, 1, 9) != propose(other, 1, 9)
    few = stored_sweep(tmp_path, {"a": {"choices": [1, 2, 3, 4, 5]}})
    assert sorted(propose(few, config, 5)["a"] for config in range(5)) == [1, 2, 3, 4, 5]  # all at one moment
    for config in range(5):
        add_config(few, propose(few, config, max(config + 1, 3)))  # the sweep grows
    assert sorted(own["a"] for own in few.configs.values()) == [1, 2, 3, 4, 5]


def test_tpe_closes_in_on_the_lowest_cost_and_keeps_away_from_failures(tmp_path):
    sweep, misses = stored_sweep(tmp_path, method="tpe", metric="-cost"), []
    for config in range(36):
        rate = (settings := propose(sweep, config, 36))["algo.lr"]
        misses.append(abs(math.log10(rate) + 5))
        add_config(sweep, settings, Result("failed") if rate > 1e-3 else misses[-1])
    assert median(misses[18:]) < 0.7  # at random it is 1.5
    assert sum(miss > 2 for miss in misses[18:]) <= 4  # at random, 7


def ended(state, *curve, reached=False):
    return Result(state, curve=[list(point) for point in curve], reached=reached)


@pytest.mark.parametrize(
    ("rivals", "metric", "behind"),
    [
        # After 100 steps the config has 10. These end far higher, but had 5 and 7 then.
        ([ended("finished", (0, 0), (1000, 50)), ended("finished", (0, 0), (1000, 70))], "return", False),
        ([ended("finished", (0, 0), (1000, 50)), ended("finished", (0, 0), (1000, 70))], "-cost", True),
        ([ended("pruned", (0, 0), (200, 30)), ended("finished", (50, 11), (900, 0))], "return", True),
        ([ended("finished", (0, 10), (900, 10))] * 3, "return", False),
        ([ended("finished", (0, n), (900, n)) for n in (0, 5, 9, 20, 30)], "return", True),
        ([ended("finished", (0, 90), (900, 90)), ended("pruned", (0, 90), (50, 90))], "return", False),
        ([ended("finished", (0, 0), (50, 90), reached=True)] * 2, "return", True),
    ],
)
def test_a_config_is_compared_with_the_others_after_as_many_steps(tmp_path, rivals, metric, behind):
    sweep = stored_sweep(tmp_path, metric=metric)
    for result in rivals:
        add_config(sweep, {}, result)
    add_config(sweep, {})
    assert is_behind(sweep, len(rivals), 100, {len(rivals): [[50, 0], [150, 20]]}) is behind


def test_one_unlucky_seed_prunes_no_config(tmp_path):
    sweep = stored_sweep(tmp_path, seeds=3)
    for score in (5, 5, 0):
        add_config(sweep, {}, ended("finished", (0, score), (900, score)))
    verdicts = [
        is_behind(sweep, 2, 100, {7: [[0, n], [steps, n]]}) for n, steps in ((0, 50), (11, 200), (9, 200))
    ]
    assert verdicts == [False, False, True]


def test_configs_rank_by_the_mean_of_their_seeds_as_read_from_the_store(tmp_path):
    sweep = stored_sweep(tmp_path, seeds=2, seed=7)
    for results in ((100, 0), (60, 70), (90, Result("failed")), (500, Result("pruned", 500)), (900,)):
        add_config(sweep, {"algo.lr": 0.1}, *results)
    sweep.write("configs", 1, 2, {"settings": {"algo.lr": 0.2}})
    sweep.write("configs", 1, 1, {"settings": {"algo.lr": 0.3}})  # late, from a host that was frozen
    read = StoredSweep.open(sweep.store, "s")
    assert read.ranking()[:3] == [1, 0, 2]
    assert (read.standing(1).score, read.settings(3)) == (65, {"algo.lr": 0.2, "seed": 8})
