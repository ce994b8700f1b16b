"""A gateway's request batcher with no socket, no Redis and a clock that the test moves."""

import itertools
import math

import msgpack
import numpy as np

from mqrl.broker.versions import Version
from mqrl.gateway.batcher import Actors, RequestBatcher
from mqrl.gateway.episodes import HeldCredit
from mqrl.gateway.protocol import external_spec
from mqrl.run.actors import make_actor
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.store.layout import Bundle
from mqrl.wire.segment import Segment, decode, encode
from tests.support.parts import trainer_for

SETTINGS = {
    "collector.envs": 4,
    "collector.segment_steps": 8,
    "network.hidden": [8],
    "network.normalize_obs": False,
    "learner.device": "cpu",
}
PAIR = {"kind": "box", "shape": [2]}
MIXED = {
    "kind": "dict",
    "spaces": {
        "grid": {"kind": "box", "shape": [2, 3]},
        "level": {"kind": "discrete", "n": 3, "start": 1},
        "parts": {
            "kind": "tuple",
            "spaces": [{"kind": "multi_binary", "n": 2}, {"kind": "box", "shape": []}],
        },
        "pixels": {"kind": "box", "shape": [3], "dtype": "uint8"},
    },
}
MIXED_OBS = {"grid": [[1, 2, 3], [4, 5, 6]], "level": 2, "parts": [[0, 1], 0.5], "pixels": [0, 7, 255]}


def opening(obs=(0, 0), **more):
    return {"op": "open", "obs": obs, **more}


def stepping(episode, obs=(0, 0), reward=1, **more):
    return {"op": "step", "episode": episode, "obs": obs, "reward": reward, **more}


def closing(episode, obs=(0, 0), reward=1, end="terminated", **more):
    return {**stepping(episode, obs, reward, **more), "op": "close", "end": end}


class OfflineGateway:
    def __init__(self, settings=None, observation=PAIR, action=None):
        spaces = {"env.observation": observation, "env.action": action or {"kind": "discrete", "n": 3}}
        config = load_config("external", SETTINGS | spaces | (settings or {}))
        self.record = Record.first(config, external_spec(config))
        self.trainer = trainer_for(config, self.record.spec)
        self.actors = Actors(*(make_actor(self.record, np.random.default_rng(0)) for _ in range(2)))
        self.sent, self.now, self.version = [], 0.0, 0
        self.batcher = RequestBatcher(config, self.record.schema, self.actors, self._note)
        self._seqs = itertools.count(1)

    def grant(self, size=math.inf, *, newer=True):
        """A credit."""
        self.version += newer
        acting = {name: array.copy() for name, array in self.trainer.weights()["acting"].items()}
        self.actors.begin(acting)
        self.actors.follow(self.version, acting)
        self.batcher.begin(
            HeldCredit(Version(Bundle("versions", self.version, 0, {}), self.version), size, math.inf)
        )
        return self

    def request(self, *envs, client="a", **more):
        return msgpack.packb({"v": 1, "seq": next(self._seqs), "client": client, "envs": envs, **more})

    def send(self, message, connection="a"):
        """The reply, or None while there is none."""
        self.batcher.accept((connection,), message, self.now)
        return self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.batcher.answer(self.now, lambda: "waiting for a learner")
        return self.sent.pop() if self.sent else None

    def ask(self, *envs, client="a", **more):
        return self.send(self.request(*envs, client=client, **more), client)["envs"]

    def open(self, *args, client="a", **more):
        return self.ask(opening(*args, **more), client=client)[0]["episode"]

    def segments(self):
        """(version, arrays), as the learner gets and checks them."""
        schema, taken = self.record.schema, []
        for version, arrays in self.batcher.recorder.take():
            self.actors.recording.annotate(arrays)
            arrays = decode(encode(Segment(version.number, 0, arrays)), schema.nbytes(worst_case=True)).arrays
            schema.check(arrays, arrays["valid"].sum())
            taken.append((version.number, arrays))
        return taken

    def rewards(self):
        return sorted(r for _, arrays in self.segments() for r in arrays["reward"][arrays["valid"]].tolist())

    def _note(self, route, message):
        self.sent.append(msgpack.unpackb(message))
