"""Runs that are made without training, and the command line without a new interpreter."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from mqrl.cli.app import run as run_cli
from mqrl.envs.describe import MaskFinder, describe
from mqrl.run.configure import load_config
from mqrl.run.record import Record, write_record
from mqrl.run.stored.epochs import Epoch
from mqrl.store import open_store
from mqrl.store.layout import Bundle, RunStore
from mqrl.wire.tensors import dump_tensors
from tests.support import small_envs as envs

ENVS = envs.__file__
EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclass
class Ended:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def command(capture, *words):
    capture.readouterr()
    with mock.patch.object(sys, "argv", ["mqrl", *map(str, words)]), pytest.raises(SystemExit) as ending:
        sys.exit(run_cli())
    return Ended(ending.value.code or 0, *capture.readouterr())


def record_run(store, name, target, observation, action, settings=None, info=None):
    mask = MaskFinder("auto").find(observation, action, info, lambda name: False)
    record = Record.first(load_config(target, settings or {}), describe(observation, action, mask))
    objects = RunStore(open_store(store), name)
    write_record(objects, record)
    Epoch(1, 1000, {"checkpoints": [], "versions": []}).write(objects)
    return objects, record


def dice_run(store, settings=None, **kwargs):
    settings = {"env.kwargs": kwargs, **(settings or {})}
    spaces = (envs.Dice.observation_space, envs.Dice.action_space)
    objects, record = record_run(store, "dice", f"{ENVS}:Dice", *spaces, settings, {"action_mask": []})
    store_version(objects, 1, random_weights(record))
    return objects, record


def random_weights(record, seed=0):
    """A new network's actions hardly depend on its input. These do."""
    from tests.support.parts import network_for

    rng, weights = np.random.default_rng(seed), {}
    for name, array in network_for(record.net_spec).arrays().items():
        scale = 2 / np.sqrt(array[0].size) if array.ndim > 1 else 0.1
        noise = scale * rng.standard_normal(array.shape)
        weights[name] = np.asarray(1 + noise if name.endswith("scale") else noise, array.dtype)
    if record.config.replay:
        weights |= {f"orders.{name}": np.zeros((), np.float32) for name in ("epsilon", "warming_up")}
    return weights


def store_version(objects, number, weights):
    parts = {"acting": dump_tensors(weights), "rest": dump_tensors({})}
    bundle = Bundle.of("versions", number, 1, parts)
    objects.write(bundle, parts)
    return bundle, parts


def always(record, action):
    weights = random_weights(record)
    weights["policy.bias"][action] = 1000
    return weights
