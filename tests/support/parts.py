"""Single parts of a run, for tests that need no more of it."""

import numpy as np
import torch

from mqrl import algorithms
from mqrl.acting.network_spec import NetworkSpec
from mqrl.config.sections import NetworkSettings
from mqrl.run.actors import make_trainer
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.training.batch import Batch, batch_arrays
from mqrl.training.gpu.runner import Runner
from mqrl.training.off_policy import Transitions
from mqrl.training.process_group import ALONE

SETTINGS = {name: algorithms.built_in(name).Settings for name in algorithms.BUILT_IN}
_PLAIN = load_config("Own-v0", {})


def trainer_for(config, spec):
    return make_trainer(Record.first(config, spec))


def net_spec_for(spec, **network) -> NetworkSpec:
    """Of the default algorithm."""
    config = _PLAIN.model_copy(update={"network": NetworkSettings(**network)})
    return algorithms.algorithm_of(config).network_spec(spec)


def network_for(net_spec):
    config = _PLAIN.model_copy(update={"algo": net_spec.algo})
    return algorithms.algorithm_of(config).make_network(net_spec)


def batch_of(segments, device=None, ranks=ALONE):
    runner, arrays = Runner(device or torch.device("cpu")), batch_arrays(segments)
    return Batch.named(runner.tensors(arrays), ranks, runner, arrays)


def transitions_of(sample):
    return Transitions.named(Runner(torch.device("cpu")).tensors(sample.arrays()))


def step_rows(replay):
    """The rows of a replay that hold steps, oldest first."""
    rows = np.arange(replay.tail, replay.head) % replay.rows
    return rows[replay._columns["valid"][rows]]
