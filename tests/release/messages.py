"""Samples of what is sent: each kind of segment, a gateway client's requests, and a run's keys in Redis."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import zmq

from mqrl import Client
from mqrl.envs.make import make_batch
from mqrl.run.actors import make_sampler, make_trainer
from mqrl.run.configure import load_config
from mqrl.run.record import Record
from mqrl.run.retry import Retrier
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from mqrl.wire.segment import Segment, encode
from tests.release.stored_runs import digest
from tests.support.parts import trainer_for

_TINY = {"network.hidden": [4], "collector.envs": 2, "collector.segment_steps": 8, "learner.device": "cpu"}
_PLAYED = {
    "trajectory": ("CartPole-v1", {"network.memory": "lstm", "network.memory_size": 2}),
    "priorities": ("Pendulum-v1", {"algo.name": "ddpg", "algo.replay_steps": 1000}),
    "relabelled": (
        "examples.bit_flip:BitFlip",
        {"algo.name": "dqn", "algo.hindsight": True, "env.kwargs.bits": 3},
    ),
    "gradient": ("CartPole-v1", {"algo.name": "a3c"}),
    "trials": ("CartPole-v1", {"algo.name": "ars"}),
    "match": ("OpenSpiel/tic_tac_toe", {}),
    "games": ("OpenSpiel/tic_tac_toe", {"algo.name": "alphazero", "algo.simulations": 2}),
    "joint": ("mpe2.simple_spread_v4:parallel_env", {"algo.name": "maddpg", "algo.replay_steps": 5000}),
}


def store_messages(folder):
    """Returns what each segment holds, and the record of a run that would take it."""
    folder.mkdir(exist_ok=True)
    facts = {}
    for name, (target, settings) in _PLAYED.items():
        record, arrays = _play(target, {**_TINY, **settings})
        config = {**record.config.table(), "import_dirs": []}
        head = {"config": config, "spaces": record.spec.to_json(), "weights": record.weights}
        facts[name] = {"digest": digest(arrays), "steps": record.schema.steps(arrays), "record": head}
        (folder / f"{name}.msgpack").write_bytes(encode(Segment(7, 1, arrays)))
    facts["packings"] = {"digest": digest(arrays := _images()), "record": None}
    (folder / "packings.msgpack").write_bytes(encode(Segment(7, 1, arrays)))
    (folder / "gateway.msgpack").write_bytes(msgpack.packb(_requests()))
    return facts


def dump_redis(client):
    """Without DUMP, whose bytes belong to one server's version."""
    readers = {
        b"hash": lambda key: ["HSET", key, *(word for pair in client.hgetall(key).items() for word in pair)],
        b"list": lambda key: ["RPUSH", key, *client.lrange(key, 0, -1)],
        b"zset": lambda key: [
            "ZADD",
            key,
            *(word for name, score in client.zrange(key, 0, -1, withscores=True) for word in (score, name)),
        ],
    }
    commands = []
    for key in sorted(client.scan_iter()):
        if (kind := client.type(key)) != b"stream":
            commands.append(readers[kind](key))
            continue
        for entry, fields in client.xrange(key):
            commands.append(["XADD", key, entry, *(word for pair in fields.items() for word in pair)])
    return msgpack.packb(commands)


def restore_redis(client, dumped):
    for command in msgpack.unpackb(dumped):
        client.execute_command(*command)


def _play(target, settings):
    config, retrier = load_config(target, settings), Retrier()
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(make_batch(config, 2)) as envs:
        envs.reset(0)
        objects, record = RunStore(open_store(scratch), "sample"), Record.first(config, envs.spec)
        if record.mapping:
            trainer = make_trainer(record, objects, retrier)
        else:
            trainer = trainer_for(config, record.spec)
        if config.algo.name == "a3c":
            record = Record.first(config, envs.spec, sum(t.numel() for t in trainer.network.parameters()))
        player = make_sampler(record, envs, np.random.default_rng(0), objects, retrier)
        player.load(trainer.weights()["acting"])
        player.begin(0, record.config.shares or 1)
        return record, player.record(lambda: False)


def _images():
    """An array for each packing."""

    def stack(channels, axis):
        pixels = np.arange(16 * 16 * channels).reshape(channels, 16, 16) % 7
        frames = [np.moveaxis(pixels + 10 * t, 0, axis) for t in range(12)]
        steps = [np.concatenate(frames[t : t + 4], axis) for t in range(8)]
        return np.uint8([[step, step + 1] for step in steps])

    return {
        "raw": np.float32([1.5, -0.0]),
        "zstd": np.arange(10_000).astype(np.uint8),
        "stack_first": stack(1, 0),
        "stack_last": stack(1, -1),
        "rgb_first": stack(3, 0),
        "rgb_last": stack(3, -1),
    }


def _requests():
    """What the client sends for one short episode of CartPole."""

    def play():
        with Client("inproc://sample") as client:
            episode = client.open(np.float32([0, 0.5, 0, -0.5]))
            episode.step([0.25, 0, 0, 0], 1.0, info={"height": 2})
            episode.close([1, 0, 0, 0], -1, terminated=False)

    requests = {}  # by seq, as the client may repeat one
    with zmq.Context.instance().socket(zmq.ROUTER) as socket, ThreadPoolExecutor(1) as thread:
        socket.rcvtimeo = 60_000
        socket.bind("inproc://sample")
        playing = thread.submit(play)
        while len(requests) < 3:
            *route, request = socket.recv_multipart()
            seq = msgpack.unpackb(request)["seq"]
            requests[seq] = request
            result = {"episode": 5, "action": 0, "version": 7, "recorded": True}
            socket.send_multipart([*route, msgpack.packb({"v": 1, "seq": seq, "envs": [result]})])
        playing.result()
    return list(requests.values())
