"""`mqrl runs` and `mqrl plot`, on several runs and on sweeps."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mqrl.fleet.revising import revise
from mqrl.run.record import write_record
from mqrl.run.stored.events import Row, write_events
from mqrl.store.layout import Bundle, to_json
from mqrl.sweeps.stored import Result
from tests.support.paying_env import Pays
from tests.support.runs import record_run
from tests.support.sweeps import RATE, add_config, stored_sweep


def add_run(name, settings, score=None, returns=(), target="Own-v0"):
    objects, record = record_run("runs", name, target, Pays.observation_space, Pays.action_space, settings)
    write_record(
        objects, replace(record, revision=2, origins=revise(target, settings, None).origins.to_json())
    )
    if score:
        parts = {"acting": b"", "rest": b"", "score": to_json(score)}
        objects.write(Bundle.of("best", 1, 1, parts), parts)
    for n, value in enumerate(returns):
        write_events(objects, "learner", n, [Row(step=100 * n, time=1e9, scalars={"episodes/return": value})])


def pixels(file, colour):
    with Image.open(file) as picture:
        return (np.abs(np.asarray(picture.convert("RGB"), int) - colour) <= 1).all(axis=2).sum()


def test_runs_are_listed_by_score_with_their_seeds_and_what_sets_them_apart(cli):
    add_run("a", {"algo.lr": 0.01, "stop.steps": 500, "env.kwargs.api_key": "hush"}, {"mean": 3.0})
    add_run("b", {"algo.lr": 0.002, "stop.steps": 500, "seed": 4}, {"mean": 7.0})
    add_run("alone", {"algo.gamma": 0.5}, target="Other-v0")
    assert [
        (row["run"], row["seed"], row["score"], row["settings"]) for row in cli("runs", "--json").json
    ] == [
        ("b", 4, 7, {"algo.lr": 0.002}),
        ("a", 0, 3, {"algo.lr": 0.01, "env.kwargs.api_key": "***"}),
        ("alone", 0, None, {}),
    ]
    assert cli("runs").out.splitlines()[1].split()[::10] == ["b", "algo.lr=0.002"]


def test_a_sweeps_trials_are_listed_by_its_metric_with_how_they_ended(cli):
    sweep = stored_sweep("runs", metric="-length")
    for name, length in (("s-0", 9), ("s-1", 4), ("other", 6)):
        add_run(name, {"eval.metric": "-length"}, {"mean": length, "merit": [-length, length]})
    add_config(sweep, {"algo.lr": 0.1}, Result("pruned", 9))
    add_config(sweep, {"algo.lr": 0.2})
    add_config(sweep, {"algo.lr": -1}, Result("failed", problem="algo.lr = -1: too low"))
    assert [(row["run"], row["score"]) for row in cli("runs", "--json").json] == [
        ("s-1", 4),
        ("other", 6),
        ("s-0", 9),
    ]
    listed = cli("runs", "--run", "s", "--json").json
    assert [(row["trial"], row["settings"], row["problem"]) for row in listed] == [
        (None, {"algo.lr": 0.2}, None),
        ("pruned", {"algo.lr": 0.1}, None),
        ("failed", {"algo.lr": -1}, "algo.lr = -1: too low"),
    ]


def test_seeds_are_one_curve_in_a_band_as_far_as_all_of_them_reach(cli):
    sweep = stored_sweep("runs", {}, seeds=8)
    add_config(sweep, {})
    for seed in range(8):
        add_run(f"s-{seed}", {"seed": seed}, returns=[0, seed % 2, seed % 2, *[9] * (seed == 7)])
    add_run("other", {"seed": 9, "algo.lr": 0.5}, returns=[0, 2])
    (band,) = cli("plot", "seeds.png", "--run", "s", "--run", "other", "--json").json["bands"]
    assert (len(band["runs"]), band["x"][0], band["x"][-1]) == (8, 0, 200)
    # The mean of eight tosses of a coin is at most 1/8 with a chance of 3.5%, and 0 with one of 0.4%.
    assert [band[key][-1] for key in ("low", "y", "high")] == pytest.approx([1 / 8, 1 / 2, 7 / 8])
    assert pixels("seeds.png", (0xCC, 0xE3, 0xF0)) > 10_000


def test_a_sweep_is_drawn_as_its_scores_against_each_setting(cli):
    sweep = stored_sweep("runs", RATE | {"env.kwargs.$x$": {"choices": [[1, 2], "$\\bad$"]}})
    assert "has ended yet" in cli("plot", "s.png", "--run", "s").err
    for rate, result in (
        (1e-5, 1.0),
        (1e-3, 5.0),
        (1e-2, Result("pruned", 0.5, steps=9)),
        (0.1, Result("failed")),
    ):
        add_config(sweep, {"algo.lr": rate, "env.kwargs.$x$": [1, 2]}, result)
    drawn = cli("plot", "s.png", "--run", "s", "--json").json["trials"]
    assert [(own["settings"]["algo.lr"], own["score"]) for own in drawn] == [
        (1e-5, 1),
        (1e-3, 5),
        (1e-2, 0.5),
        (0.1, None),
    ]
    for colour in ((0x00, 0x72, 0xB2), (0xE6, 0x9F, 0x00), (0xD5, 0x5E, 0x00)):
        assert pixels("s.png", colour) > 100
