import pytest

from mqrl.config.schedule import Schedule
from mqrl.errors import BadInput
from mqrl.run.configure import load_config


def lr(written, steps=None, stored=None):
    return load_config("Plain-v0", {"algo.lr": written, "stop.steps": steps}, stored)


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
