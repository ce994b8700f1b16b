"""The algorithms and encoders that no stored run has. Their weights follow from their names, so only those
and their shapes are stored.
"""

import math
import zlib

import numpy as np

from mqrl.api.policy import Policy
from mqrl.gateway.protocol import external_spec
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from tests.support.parts import trainer_for


def _image(*shape):
    return {"kind": "box", "shape": list(shape), "dtype": "uint8"}


_VECTOR = {"kind": "box", "shape": [3], "low": -2, "high": 3}
_CHOICE = {"kind": "discrete", "n": 3, "start": -1}
_MIXED = {"kind": "tuple", "spaces": [_VECTOR, _CHOICE, {"kind": "multi_binary", "n": 2}]}
_REPLAY = {"algo.replay_steps": 1000}
_NETWORKS = {  # the observation, the action and the settings
    "lstm": (_MIXED, _MIXED, {"network.memory": "lstm", "network.memory_size": 4}),
    "nature": (_image(4, 36, 36), _VECTOR, {"network.encoder": "nature"}),
    "small": (_image(4, 20, 20), _VECTOR, {"network.encoder": "small", "network.image_scale": "centered"}),
    "resnet": (_image(36, 36, 3), _VECTOR, {"network.encoder": "resnet", "algo.name": "impala"}),
    "board": ({"kind": "tuple", "spaces": [_image(2, 5, 5), _VECTOR]}, _VECTOR, {"network.encoder": "board"}),
    "tower": (_image(2, 5, 5), _VECTOR, {"network.encoder": "tower", "network.blocks": 1}),
    "dqn": (_VECTOR, _CHOICE, {"algo.name": "dqn", **_REPLAY}),
    "rainbow": (_VECTOR, _CHOICE, {"algo.name": "rainbow", **_REPLAY}),
    "td3": (_VECTOR, _VECTOR, {"algo.name": "td3", **_REPLAY}),
}


def describe_networks():
    facts = {}
    for name, (observation, action, settings) in _NETWORKS.items():
        spaces = {"env.observation": observation, "env.action": action}
        config = load_config(
            "external", {**spaces, "network.hidden": [4], "learner.device": "cpu", **settings}
        )
        record = Record.first(config, external_spec(config))
        trainer = trainer_for(config, record.spec)
        version = _schemas({n: array for part in trainer.weights().values() for n, array in part.items()})
        facts[name] = {
            "record": {"config": config.table(), "spaces": record.spec.to_json()},
            "version": version,
            "checkpoint": _schemas(trainer.save()),
            "answers": answers_of(record, filled(version)),
        }
    return facts


def filled(schemas):
    """Weights at random, small enough to keep actions inside their bounds. What must be positive is 1."""
    arrays = {}
    for name, (dtype, shape, values) in schemas.items():
        if name.startswith(("counts.", "normalizer.", "returns.", "optimizer.", "value_scale")):
            values = np.ones(shape)
        elif values is None:
            size = 2 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.5
            size = size / 10 if name == "policy.weight" else size
            # NumPy promises this older generator's stream for ever.
            values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-size, size, shape)
        arrays[name] = np.asarray(values, dtype).reshape(shape)
    return arrays


def answers_of(record, weights):
    """For each step of an episode: the value, and the action's numbers."""
    policy, space = Policy(record, 0, weights), record.spec.observation
    random, state, found = np.random.RandomState(0), None, []
    for _ in range(3):
        leaves = [
            random.randint(leaf.low[0], leaf.high[0] + 1, leaf.shape, np.int64) for leaf in space.leaves
        ]
        obs = space.join(
            [values.astype(leaf.dtype) for values, leaf in zip(leaves, space.leaves, strict=True)]
        )
        value = policy.value(obs, state)
        action, state = policy.act(obs, state)
        found.append(np.hstack([value, *(action if isinstance(action, tuple) else [action])]).tolist())
    return found


def _schemas(arrays):
    """With the values of the few that cannot be made up."""
    return {
        name: [a.dtype.str, list(a.shape), a.tolist() if name.startswith(("replay.", "orders.")) else None]
        for name, a in arrays.items()
    }
