"""One trial, on a run that is stored already."""

import threading

from mqrl.fleet.location import RunLocation
from mqrl.sweeps.leases import Leases
from mqrl.sweeps.trial import Trial
from tests.support.paying_env import Pays
from tests.support.runs import record_run
from tests.support.sweeps import stored_sweep


def test_a_trial_that_was_being_pruned_trains_no_further_and_without_an_evaluator_scores_its_curve(tmp_path):
    sweep, ended = stored_sweep(tmp_path), threading.Event()
    record_run(tmp_path, "s-0", "Own-v0", Pays.observation_space, Pays.action_space, {"stop.steps": 1000})
    lease = Leases(sweep).take(0)
    lease.progress.pruned, lease.progress.curve = True, [[100, 3.0], [200, 4.0]]
    trial = Trial(RunLocation.of("s-0", None, tmp_path), sweep.plan, lease, dict, ended.set)
    trial.start()
    assert ended.wait(120)
    assert (trial.error, trial.result.state, trial.result.score) == (None, "pruned", 4.0)
