"""How each run of a release is trained: in `home`/project, and into the store `home`/runs."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

from mqrl import attach
from mqrl.store import open_store
from mqrl.sweeps.stored import StoredSweep
from tests.release.commands import mqrl, mqrl_process
from tests.release.messages import dump_redis
from tests.support.servers import RedisServer, wait_until
from tests.support.shell import CHECKOUT, MQRL, settings

EXAMPLES = ("bit_flip.py", "harbour.py", "inventory.py", "qr_dqn.py")
OWN_FILES = Path(__file__).with_name("project")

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
# The run ends in the second, and a resume takes it into the third.
STAGES = (
    "[{ kwargs = { distance = 1 }, until_steps = 128 }, { kwargs = { distance = 2 }, until_steps = 256 }, {}]"
)
AS_PIXELS = (
    '["AddRenderObservation", { name = "ResizeObservation", kwargs = { shape = [36, 36] } },'
    ' "GrayscaleObservation", { name = "FrameStackObservation", kwargs = { stack_size = 2 } }]'
)
# These take megabytes, or hundreds of kilobytes. Store them again when their tensors change.
LARGE = ("image", "image-replay", "maddpg", "alphazero")

_TINY_RUNS = {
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
    "small-image": [
        "Pendulum-v1",
        *settings(f"env.wrappers={AS_A_BOARD}", "network.encoder=tower", "network.blocks=1"),
        *settings("network.filters=2"),
    ],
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
    "own-algorithm": ["CartPole-v1", "--algo", "qr_dqn.py:QrDqn", *SMALL_REPLAY],
    "hindsight": ["bit_flip.py:BitFlip", *SMALL_REPLAY, *settings("env.kwargs.bits=4"), "--steps", 128],
    "curriculum": [
        "harbour.py:Harbour",
        *settings(f"curriculum.stages={STAGES}", "env.kwargs.distance=5", "eval.kwargs.distance=2"),
        *settings("eval.metric=is_success"),
    ],
    "controller": [
        "inventory.py:Inventory", *settings("start.demos=inventory.py:base_stock", "start.demo_episodes=2"),
    ],
    "data-set": ["Pendulum-v1", "--algo", "td3", *SMALL_REPLAY, *settings("start.demos=logs.npz")],
    "started": ["CartPole-v1", *settings("start.run=on-policy")],
    "tracked": ["CartPole-v1", *settings("track.mlflow.experiment=stored")],
    "shipped": ["harbour.py:Harbour", "--ship", ".", *settings("env.kwargs.distance=3")],
    "changed": ["CartPole-v1"],
}  # fmt: skip

# These have the release's defaults and its choices, but for what would make them large.
_NARROW = settings(
    "network.hidden=[8, 8]", "learner.device=cpu", "eval.episodes=2", "publish.keep=2", "checkpoint.keep=2",
)  # fmt: skip
_DEFAULT_RUNS = {
    "ppo": ["inventory.py:Inventory", "--steps", 2048, *settings("staleness.max_lag=0")],
    "dqn": ["harbour.py:Harbour", "--algo", "dqn", "--steps", 512],
    "sac": ["waiting.py:Waiting", "--steps", 256],  # which `auto` chooses, with a process for each copy
}
RUNS = [*_TINY_RUNS, *_DEFAULT_RUNS, "object"]


def write_project(folder):
    """A user's files, as this release's manual has them written."""
    shutil.copytree(OWN_FILES, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in EXAMPLES:
        shutil.copy(CHECKOUT / "examples" / name, folder)


def train(home, run):
    where = ["--run", run, "--store", home / "runs"]
    if run == "object":
        subprocess.run([sys.executable, "script.py", home / "runs", "320"], check=True)
    elif run in _DEFAULT_RUNS:
        mqrl_process("train", *_DEFAULT_RUNS[run], *_NARROW, *where)
    else:
        target, *options = _TINY_RUNS[run]
        words = [target, *TINY, *options, *where]
        _SPECIAL.get(run, _train)(home, where, words)


def _train(home, where, words):
    mqrl_process("train", "--steps", 320, *words)  # unless they give other steps


def _train_in_two_epochs(home, where, words):
    """So that its chains have several links."""
    mqrl_process("train", *words, "--steps", 128)
    _train(home, where, words)


def _train_with_orders_a_pin_and_its_redis(home, where, words):
    mqrl_process("init", *words, "--steps", 320)
    for order in (["pause"], ["resume"], ["scale", 1]):
        mqrl(*order, *where)
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        _train(home, where, [*words, "--redis", server.url])
        (home / "runs" / "on-policy.redis.msgpack").write_bytes(dump_redis(server.client()))
    mqrl("versions", "pin", "latest", *where)


def _train_from_logs_that_are_then_gone(home, where, words):
    env, rows = gym.make("Pendulum-v1", max_episode_steps=20), []
    for seed in range(3):
        obs, _ = env.reset(seed=seed)
        for _ in range(20):
            after, reward, *ends, _ = env.step(action := -obs[1:2])
            rows.append((obs, action, reward, *ends))
            obs = after
    names = ("observations", "actions", "rewards", "terminals", "timeouts")
    np.savez(logs := home / "project" / "logs.npz", **dict(zip(names, zip(*rows, strict=True), strict=True)))
    _train(home, where, words)
    logs.unlink()


def _train_in_a_folder_that_is_then_gone(home, where, words):
    (folder := home / "shipped").mkdir()
    shutil.copy(home / "project" / "harbour.py", folder)
    with contextlib.chdir(folder):
        _train(home, where, words)
    shutil.rmtree(folder)


def _train_and_change_while_live(home, where, words):
    _train(home, where, words)
    mqrl("init", *where, "--steps", 512)
    mqrl("pause", *where)  # or it might end before the changes come
    with _running("train", *where, "--steps", 512) as command:
        run = attach("changed", store=home / "runs")
        wait_until(lambda: any(worker["role"] == "collector" for worker in run.status()["workers"]), 60)
        run.set({"algo.lr": 1e-4})
        run.set({"env.kwargs.max_episode_steps": 12})
        mqrl("resume", *where)
        assert command.wait() == 0


_SPECIAL = {
    "replay": _train_in_two_epochs,
    "on-policy": _train_with_orders_a_pin_and_its_redis,
    "data-set": _train_from_logs_that_are_then_gone,
    "shipped": _train_in_a_folder_that_is_then_gone,
    "changed": _train_and_change_while_live,
}


def sweep(home):
    """Returns the outcome of a search of two configs. A third is then begun, and left with its lease."""
    words, store = ["sweep", "sweep.toml", "--store", home / "runs"], open_store(home / "runs")
    finished, _ = mqrl_process(*words, "--set", "sweep.trials=2")
    with _running(*words):
        wait_until(lambda: store.keys("sweep-2/config/"), 60)
    stored = StoredSweep.open(store, "sweep")
    assert (list(stored.leases), sorted(stored.results)) == ([2], [0, 1]), (
        "The trial was too quick. Try again."
    )
    return finished


@contextlib.contextmanager
def _running(*words):
    with subprocess.Popen([MQRL, *map(str, words)], stdout=subprocess.DEVNULL) as command:
        try:
            yield command
        finally:
            command.terminate()
