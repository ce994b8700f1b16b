"""Sweeps that are made without training."""

from dataclasses import asdict, replace

from mqrl.store import open_store
from mqrl.sweeps.file import read_sweep_file
from mqrl.sweeps.stored import Plan, Result, StoredSweep

RATE = {"algo.lr": {"low": 1e-6, "high": 1e-1, "log": True}}


def stored_sweep(store, space=RATE, name="s", **plan):
    usual = Plan({}, space, "random", 0, 1, "return", None, "training", {})
    sweep = StoredSweep(open_store(store), name, replace(usual, **plan))
    sweep.write_plan()
    return sweep


def add_config(sweep, settings, *results):
    """A result is a `Result`, or the score of a finished trial."""
    sweep.write("configs", config := len(sweep.configs), 1, {"settings": settings})
    for trial, result in zip(sweep.trials_of(config), results, strict=False):
        result = result if isinstance(result, Result) else Result("finished", result, result, 1, steps=100)
        sweep.write("results", trial, 1, asdict(result))


def finished_sweep(store, file, options=None):
    """Writes a sweep's file, and stores that sweep as if it had run."""
    file.write_text('env.target = "CartPole-v1"\nsweep = { trials = 2, space.algo.lr = [1e-4, 1e-3] }\n')
    space = {"algo.lr": {"choices": [1e-4, 1e-3]}}
    sweep = stored_sweep(store, space, file.stem, file=read_sweep_file(str(file), options or {}).identity)
    add_config(sweep, {"algo.lr": 1e-4}, 20.0)
    add_config(sweep, {"algo.lr": 1e-3}, 300.0)
    sweep.write("rescores", 1, 0, {"score": 280.0, "episodes": 30})
    return sweep
