"""Stores this release's runs and messages, which every later release must open.

    python -m tests.release.make_runs [--replace | --add]

Beside each run goes RUN.json: what this release made of it.
"""

import argparse
import contextlib
import json
import shutil
import socket
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np

from mqrl import load
from mqrl.run.record import open_run
from mqrl.store import open_store
from tests.release.commands import mqrl, mqrl_process
from tests.release.messages import dump_redis, store_messages
from tests.release.networks import describe_networks
from tests.release.stored_runs import STORED, answers, archive_digest
from tests.support.servers import RedisServer
from tests.support.shell import CHECKOUT, settings

TINY = settings(
    "network.hidden=[8]", "learner.device=cpu", "collector.count=1", "collector.envs=4",
    "collector.segment_steps=8", "algo.batch_steps=64", "publish.keep=2", "checkpoint.keep=2",
    "checkpoint.every_s=1000", "eval.episodes=2", "eval.every_s=1000",
)  # fmt: skip
SMALL_REPLAY = settings(
    "algo.replay_steps=2000", "algo.warmup_steps=64", "algo.minibatch_size=16", "algo.samples_per_step=1",
)  # fmt: skip
AS_A_BOARD = (
    '[{ name = "FrameStackObservation", kwargs = { stack_size = 6 } },'
    ' { name = "ReshapeObservation", kwargs = { shape = [3, 3, 2] } }]'
)
AS_PIXELS = (
    '["AddRenderObservation", { name = "ResizeObservation", kwargs = { shape = [36, 36] } },'
    ' "GrayscaleObservation", { name = "FrameStackObservation", kwargs = { stack_size = 2 } }]'
)
RUNS = {
    "on-policy": [
        "CartPole-v1",
        *settings("network.memory=gru", "network.memory_size=8", "collector.backend=onnx"),
        *settings('algo.lr={ kind = "linear", start = 1e-3, end = 1e-4 }'),
    ],
    "replay": ["Pendulum-v1", "--algo", "sac", *SMALL_REPLAY, *settings("archive.enabled=true")],
    "self-play": [
        "OpenSpiel/tic_tac_toe", "--algo", "alphazero",
        *settings("algo.replay_steps=2000", "algo.minibatch_size=16", "algo.samples_per_step=1"),
        *settings("algo.simulations=4", "algo.min_games=0", "selfplay.max_games=2", "selfplay.threshold=0"),
    ],
    "two-policies": [
        "OpenSpiel/tic_tac_toe",
        *settings('policies.each={ agents = "*", separate = true }', "network.encoder=mlp"),
        *settings("policy_map.capacity=1", "policy_map.spill=store", "algo.batch_steps=128"),
    ],
    "image": ["Pendulum-v1", *settings(f"env.wrappers={AS_A_BOARD}")],
    "image-replay": [
        "MountainCar-v0", "--algo", "rainbow", *SMALL_REPLAY,
        *settings(f"env.wrappers={AS_PIXELS}", "env.kwargs.render_mode=rgb_array"),
        *settings("env.kwargs.max_episode_steps=20", "algo.atoms=5", "algo.optimizer=sgd"),
    ],
    "a3c": ["CartPole-v1", "--algo", "a3c"],
    "ars": ["Pendulum-v1", "--algo", "ars", *settings("algo.directions=4", "algo.max_episode_steps=20")],
    "maddpg": ["mpe2.simple_spread_v4:parallel_env", "--algo", "maddpg", *SMALL_REPLAY],
    "alphazero": [
        "OpenSpiel/connect_four", "--algo", "alphazero", *SMALL_REPLAY,
        *settings("algo.simulations=4", "algo.min_games=0", "selfplay.max_games=2", "selfplay.threshold=0"),
        *settings("network.blocks=1", "network.filters=4"),
    ],
}  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true", help="only for a version that is not yet released")
    parser.add_argument("--add", action="store_true", help="on a release's own code: the runs that it lacks")
    asked = parser.parse_args()
    release = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    if (folder := STORED / release).exists() and not (asked.replace or asked.add):
        sys.exit(
            f"{folder} exists, and a release's runs never change. Raise the version in pyproject.toml, "
            f"or if {release} has not been released yet, add --replace."
        )
    runs = [run for run in RUNS if not (asked.add and (folder / run).exists())]
    # A run that imports a module records the folder that it was started in.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir("/"):
        store = Path(scratch)
        for run in runs:
            _train(store, run)
            (store / f"{run}.json").write_text(_readable(_describe(store, run)))
        if not asked.add:
            (store / "sent.json").write_text(_readable(store_messages(store / "sent")))
            (store / "networks.json").write_text(_readable(describe_networks()))
        for lock in store.glob("*/*.lock"):
            lock.unlink()
        _refuse_traces_of_this_machine(store)
        if asked.replace:
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(store, folder, dirs_exist_ok=True)


def _train(store, run):
    where = ["--run", run, "--store", store]
    train = [*RUNS[run][:1], *TINY, *RUNS[run][1:], *where]
    if run == "replay":  # it has an earlier epoch, and chains of several links
        mqrl_process("train", *train, "--steps", 128)
    if run != "on-policy":
        mqrl_process("train", *train, "--steps", 320)
        return
    # This one has orders and a pin, and leaves its keys in a Redis.
    mqrl_process("init", *train, "--steps", 320)
    for words in (["pause"], ["resume"], ["scale", 1]):
        mqrl(*words, *where)
    with tempfile.TemporaryDirectory() as home, RedisServer(Path(home)) as server:
        mqrl_process("train", *train, "--steps", 320, "--redis", server.url)
        (store / "on-policy.redis.msgpack").write_bytes(dump_redis(server.client()))
    mqrl("versions", "pin", "latest", *where)


def _describe(store, run):
    status, versions, config = (
        mqrl(command, "--run", run, "--store", store) for command in ("status", "versions", "config")
    )
    names = ["latest", "best", *(["champion"] if status["league"] else [])]
    names += [row["version"] for row in versions["versions"] if "pinned" in row["marks"]]
    questions = _questions(open_run(open_store(store), run)[1].spec)
    policies = [
        {"version": version, "policy": name, **answers(load(run, store, version, name), questions)}
        for version in names
        for name in (status["policies"] if config["policies"] else [None])
    ]
    return {
        "status": status,
        "versions": versions,
        "config": config,
        "questions": questions,
        "policies": policies,
        "archive": archive_digest(store, run) if config["archive"]["enabled"] else None,
    }


def _questions(spec):
    rng, leaf = np.random.default_rng(0), spec.observation.leaves[0]
    return [
        {
            "obs": rng.integers(*((0, 256) if leaf.dtype == np.uint8 else (-2, 3)), leaf.shape).tolist(),
            "mask": spec.mask_in and (rng.permutation(spec.logits) < 5).tolist(),
        }
        for _ in range(6)
    ]


def _readable(facts):
    """A line for each kind of fact."""
    return "{\n" + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in facts.items()) + "\n}\n"


def _refuse_traces_of_this_machine(store):
    paths = [f"{path}/" for path in (tempfile.gettempdir(), CHECKOUT, Path.home(), sys.prefix)]
    host = socket.gethostname()  # a short one would turn up in weights by chance
    traces = [*(path for path in paths if len(path) > 2), host if len(host) > 5 else f'"{host}"']
    for file in (file for file in store.rglob("*") if file.is_file()):
        if found := [trace for trace in traces if trace.encode() in file.read_bytes()]:
            sys.exit(f"{file.relative_to(store)} holds {found[0]}, so nothing was stored.")


if __name__ == "__main__":
    main()
