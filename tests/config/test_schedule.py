import pytest

from mqrl.config.schedule import Schedule
from mqrl.errors import BadInput
from mqrl.run import configure
from mqrl.run.configure import load_config

RISE = {"kind": "linear", "start": 0.4, "end": 1.0, "steps": 1_000_000}  # algo.importance_exponent's default


def lr(written, steps=None, stored=None):
    """Under an algorithm whose default rate is a plain number."""
    return load_config("Plain-v0", {"algo.name": "ars", "algo.lr": written, "stop.steps": steps}, stored)


@pytest.mark.parametrize(
    ("written", "values"),
    [
        (2, [2, 2, 2, 2, 2]),
        ({"kind": "linear", "start": 4, "end": 1, "steps": 300}, [4, 3, 2, 1, 1]),
        ({"kind": "cosine", "start": 5, "end": 1, "steps": 300}, [5, 4, 2, 1, 1]),  # cos 60° is a half
        ({"kind": "piecewise", "points": [[50, 1], [150, 3], [350, 1]]}, [1, 2, 2.5, 1.5, 1]),
        ({"kind": "piecewise", "points": [[150, 7]]}, [7, 7, 7, 7, 7]),
    ],
)
def test_a_schedule_gives_its_values_and_is_stored_whole(written, values):
    schedule = lr(written).algo.lr
    assert [schedule.at(steps) for steps in range(0, 500, 100)] == pytest.approx(values)
    assert Schedule.model_validate(schedule.model_dump()) == schedule


def test_a_decay_lasts_for_the_runs_steps_and_a_longer_resume_does_not_rewind_it():
    written = {"kind": "Linear", "start": 1}
    first = lr(written, "1e3")
    assert first.algo.lr.at(250) == 0.75
    assert lr(written, 5000, first).algo.lr.at(250) == 0.75


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ({"kind": "linear", "start": 1}, "needs `steps`, or a run with --steps"),
        ({"kind": "cosine", "steps": 5}, "needs `start`"),
        ({"start": 1, "end": 0.5}, "`end` and `steps` go with"),
        ({"kind": "liner", "start": 1}, "Did you mean 'linear'"),
        ({"kind": "linear", "begin": 1, "steps": 5}, "no setting 'algo.lr.begin'"),
        ({"kind": "piecewise", "points": [[5, 1], [5, 0]]}, "rising order"),
        ({"kind": "piecewise", "points": [[5, 1]], "start": 3}, "takes `points` only"),
        ({"points": [[5, 1]]}, 'goes with kind = "piecewise"'),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(written, message):
    with pytest.raises(BadInput, match=message):
        lr(written)


def exponent(settings, stored=None):
    config = load_config("Plain-v0", {"algo.name": "maddpg", **settings}, stored)
    return config.table()["algo"]["importance_exponent"]


@pytest.mark.parametrize(
    ("limits", "steps"),
    [({"stop.steps": 5000}, 5000), ({}, 10**6), ({"stop.minutes": 3, "stop.target_return": 9}, 10**6)],
)
def test_a_default_decay_lasts_for_the_runs_steps_or_else_for_its_own(limits, steps):
    assert exponent(limits) == RISE | {"steps": steps}
    first = load_config("Plain-v0", {"algo.name": "maddpg", **limits})
    assert exponent({"stop.steps": 7_000_000}, first) == RISE | {"steps": steps}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"start": 0.5}, RISE | {"start": 0.5}),
        ({"start": 2.0}, RISE | {"start": 2.0, "end": 2.0}),  # which would otherwise fall
        ({"kind": "cosine"}, RISE | {"kind": "cosine"}),
        ({"steps": 9}, RISE | {"steps": 9}),
        ({"kind": "linear", "start": 0.5, "steps": 9}, RISE | {"start": 0.5, "end": 0, "steps": 9}),
        ({"kind": "constant", "start": 0.5}, 0.5),
        (0.5, 0.5),
    ],
)
def test_a_part_of_a_schedule_changes_the_default_decay_and_a_whole_one_replaces_it(written, meant):
    assert exponent({"algo.importance_exponent": written}) == meant


def test_a_policy_changes_its_own_copy_of_a_default_decay():
    own = {"policies.a.agents": ["*"], "policies.a.algo.importance_exponent.start": 0.1}
    config = load_config("Plain-v0", {"algo.name": "td3", "stop.steps": 5000, **own})
    assert config.policies["a"].algo["importance_exponent"] == RISE | {"start": 0.1, "steps": 5000}


@pytest.mark.parametrize(("steps", "length"), [(5000, 5000), (None, 10**6)])
def test_a_presets_decay_needs_no_length(steps, length, tmp_path, monkeypatch):
    preset = 'match = ["Plain-v0"]\nars.algo.lr = { kind = "cosine", start = 2, end = 1 }'
    (tmp_path / "plain.toml").write_text(preset)
    monkeypatch.setattr(configure, "PRESETS", tmp_path)
    assert load_config("Plain-v0", {"algo.name": "ars", "stop.steps": steps}).algo.lr.steps == length
