"""`mqrl.start`, `mqrl.attach` and callbacks."""

import logging
import threading

import numpy as np
import pytest

import mqrl
from mqrl.api.handle import Run
from mqrl.api.terminal import showing_logs
from mqrl.fleet.location import RunLocation
from tests.support.runs import dice_run
from tests.support.servers import wait_until
from tests.support.shell import PATIENCE_S, balances


@pytest.mark.slow
def test_two_runs_go_on_from_one_process_and_each_ends_in_its_own_way(tmp_path, capfd):
    seen = []

    def fail_when_told(status):
        seen.append(status)
        if len(seen) > 1 and status["updates"] and told.is_set():
            raise ZeroDivisionError("mine")

    told, logger = threading.Event(), logging.getLogger("mqrl")
    before = logger.handlers, logger.level, logger.propagate
    options = {"store": tmp_path, "collectors": 1, "settings": {"eval.enabled": False}}
    loud = mqrl.start("CartPole-v1", **options)
    quiet = mqrl.start("Acrobot-v1", run="quiet", quiet=True, callback=fail_when_told, **options)
    try:
        assert mqrl.attach("quiet", store=tmp_path).status()["run"] == "quiet"
        assert loud.name == "cartpole"
        with pytest.raises(mqrl.BadInput, match="already training the run 'quiet'"):
            mqrl.start("Acrobot-v1", run="quiet", **options)
        elsewhere = Run(RunLocation.of("cartpole", None, tmp_path), None)  # as another process attaches
        for handle in (loud, elsewhere):
            with pytest.raises(TimeoutError):
                handle.wait(timeout=0.01)
        told.set()
        with pytest.raises(ZeroDivisionError, match="mine"):
            quiet.wait(PATIENCE_S)
        status = quiet.status()
        assert (status["state"], seen[-1].keys()) == ("stopped", status.keys())
        assert status["updates"] >= seen[-1]["updates"]
        assert balances(status)

        wait_until(lambda: len(elsewhere.history()[0]), PATIENCE_S, "a point of a live run")
        assert loud.status()["state"] == "running"
        early = loud.history()
        elsewhere.stop()
        result = loud.wait(PATIENCE_S)
    finally:
        loud.stop(), quiet.stop()
    assert (result.status["state"], result.steps) == ("finished", elsewhere.wait().steps)
    steps, returns = loud.history("episodes/return")
    assert (steps[-1], returns[-1]) == (result.steps, pytest.approx(result.return_mean))
    assert (np.diff(steps) > 0).all()
    np.testing.assert_array_equal(early, (steps[: len(early[0])], returns[: len(early[0])]))
    with pytest.raises(mqrl.BadInput, match="Did you mean 'episodes/return'"):
        loud.history("episodes/retrun")
    assert len(loud.history("eval/return")[0]) == 0
    err = capfd.readouterr().err
    assert "[cartpole] Run 'cartpole'" in err
    assert "Acrobot" not in err
    assert err.count("Saved at") == 1
    assert (logger.handlers, logger.level, logger.propagate) == before


def test_a_run_that_never_started_has_a_status_no_history_and_can_be_stopped(tmp_path):
    dice_run(tmp_path)
    run = mqrl.attach(store=tmp_path)
    assert (run.name, run.status()["state"]) == ("dice", "created")
    assert [len(array) for array in run.history()] == [0, 0]
    with pytest.raises(TimeoutError):
        run.wait(0)
    run.stop()
    assert run.wait(0).steps == 0
    with pytest.raises(mqrl.BadInput, match="Did you mean 'dice'"):
        mqrl.attach("dise", store=tmp_path)


def test_logs_that_overlap_stay_apart_and_leave_the_logger_as_it_was():
    logger, first, second = logging.getLogger("mqrl"), [], []
    before, entered, left = logger.handlers, threading.Event(), threading.Event()

    def log_second():
        with showing_logs(second.append, logging.WARNING):
            entered.set()
            left.wait()
            logger.info("hidden"), logger.warning("second")

    with showing_logs(first.append):
        (thread := threading.Thread(target=log_second)).start()
        entered.wait()
        logger.info("first")
    left.set()
    thread.join()
    assert (first, second, logger.handlers) == (["first"], ["second"], before)
