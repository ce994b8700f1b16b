"""Python objects in place of import paths."""

import collections
import enum
import functools
import sys
import threading
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch

import mqrl
from mqrl.api.objects import named, recall
from mqrl.config import objects
from mqrl.envs.make import make_batch
from mqrl.fleet.supervisor import Supervisor
from mqrl.run.configure import load_config
from mqrl.run.record import open_run
from mqrl.store import open_store
from tests.support import small_envs
from tests.support.runs import record_run

CELL = """
import functools
import gymnasium as gym
import numpy as np

SIZE = 3
NAMES = {"a", "b", "c"}
NOISE = np.random.default_rng()

@functools.cache
def width(n):
    return n and 1 + width(n - 1)

class Line(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, goal=None):
        self.goal, self.observation_space = goal, gym.spaces.Box(-1, 1, (width(SIZE),))

    @functools.cached_property
    def blank(self):
        return np.zeros(SIZE, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.blank, {"names": NAMES, "noise": NOISE.random()}

    def step(self, action):
        return self.blank, 1.0, True, False, {}

make = lambda: Line()
"""


def cell(text=CELL, file="<cell 1>"):
    exec(compile(text, file, "exec"), names := {"__name__": "__main__"})
    return names


def config_of(target, settings=None, stored=None):
    return load_config(*named(target, settings or {}), stored)


def probe(config):
    with Supervisor() as supervisor:
        return supervisor.ask("probe", {"config": config.table()})


@pytest.fixture(autouse=True)
def _no_objects_or_ids_stay(monkeypatch):
    monkeypatch.setattr(objects, "_objects", {})
    monkeypatch.setattr(objects, "_pickles", {})
    before = set(gym.registry)
    yield
    for env_id in gym.registry.keys() - before:
        del gym.registry[env_id]


@pytest.mark.parametrize("value", [enum.IntEnum("Mode", "easy hard").hard, collections.Counter(a=1)])
def test_an_argument_that_only_resembles_a_plain_value_is_held_as_an_object(value):
    assert named("Own-v0", {"env.kwargs": {"own": value}})[1]["env"]["kwargs"]["own"].startswith("<")


def test_an_objects_name_follows_its_code_and_data_and_not_its_place_or_use():
    def name(names):
        return named(names["make"], {})[0]

    first = name(used := cell())
    assert first.endswith(">:Line")
    used["Line"]().reset(), used["Line"].action_space.sample()
    assert name(used) == first
    assert name(cell(f"# a comment\n\ngoal = 7\n{CELL}", "<cell 9>")) == first
    edits = [("SIZE = 3", "SIZE = 4"), ("1.0, True", "2.0, True"), ("Line()", "Line(1)"), ("1 + w", "2 + w")]
    edits += [("default_rng()", "default_rng(1)"), ("default_rng()", "default_rng(2)")]
    assert len({first, *(name(cell(CELL.replace(*edit))) for edit in edits)}) == 1 + len(edits)


def test_what_can_be_imported_is_recorded_as_its_path():
    config = config_of(small_envs.Dice, {"env.wrappers": [gym.wrappers.FlattenObservation]})
    assert config.env.target == "tests.support.small_envs:Dice"
    assert config.env.wrappers[0].name == "FlattenObservation"
    assert small_envs.__file__.removesuffix("/tests/support/small_envs.py") in config.import_dirs
    assert config_of("CartPole-v1").env.target == "CartPole-v1"
    assert objects._pickles == {}


def test_arguments_arrive_as_they_were_given_and_only_small_arrays_are_stored():
    small, large = np.array([[0.1, np.inf]], np.float32), np.arange(2000, dtype=np.uint16)
    goal = {"small": small, "large": large, "by_number": {1: "one"}, "rule": abs, "plain": [1, "a"]}
    config = config_of(cell()["Line"], {"env.kwargs.goal": goal})
    large[0] = 9
    with closing(make_batch(config, 1)) as envs:
        got = envs._envs[0].goal
    np.testing.assert_array_equal(got.pop("small"), small, strict=True)
    np.testing.assert_array_equal(got.pop("large"), np.arange(2000, dtype=np.uint16), strict=True)
    assert got == {"by_number": {1: "one"}, "rule": abs, "plain": [1, "a"]}
    assert [objects.label_of(name) for name in objects.names_in(config.env.kwargs)] == [
        "array",
        "dict",
        "abs",
    ]


def test_a_child_gets_the_ids_that_this_process_registered_and_its_objects_as_they_were():
    names = cell()
    gym.register("Line-v0", names["Line"])
    gym.register("Outer", lambda: gym.wrappers.FrameStackObservation(gym.make("Line"), 2))
    gym.register("Lake-v0", "gymnasium.envs.toy_text:FrozenLakeEnv", kwargs={"map_name": "8x8"})
    config = config_of("Outer")
    names["SIZE"] = 5
    assert probe(config)["spaces"]["observation"]["shape"] == [2, 3]
    with closing(make_batch(config_of("Lake"), 1)) as envs:
        assert envs._envs[0].observation_space.n == 64
    assert objects.is_object(config_of("Lake").env.target)


def test_a_breakpoint_in_a_worker_says_where_it_is_and_what_to_do():
    config = config_of(cell(CELL.replace("action):", "action):\n        breakpoint()"))["Line"])
    with pytest.raises(mqrl.BadInput, match=r"breakpoint\(\) in <cell 1>, line 28.*--debug"):
        probe(config)


@pytest.mark.parametrize(
    ("target", "options", "fix"),
    [
        (lambda: gym.make("CartPole-v1"), dict, r'mqrl.train\(lambda: gym.make\("CartPole-v1"\)\)'),
        (small_envs.Dice, dict, r"mqrl.train\(lambda: Dice\(...\)\)"),
        (lambda: 7, dict, "The target is 7. Give a name, a class or a function"),
        (
            lambda: "CartPole-v1",
            lambda: {"settings": {"network.encoder": torch.nn.Tanh()}},
            "its class: Tanh",
        ),
        (lambda: functools.partial(print, threading.Lock()), dict, "cannot be copied.*lock.*inside it"),
        (lambda: "CartPole-v1", lambda: {"callback": 3}, "callback should be a function"),
        (lambda: "CartPole-v1", lambda: {"settings": {"algo.rate": 1}}, "no setting 'algo.rate'"),
    ],
)
@pytest.mark.parametrize("call", ["train", "start"])
def test_what_cannot_be_used_is_refused_with_its_fix(call, target, options, fix, tmp_path):
    with pytest.raises(mqrl.BadInput, match=fix):
        getattr(mqrl, call)(target(), store=tmp_path / "runs", **options())
    assert not (tmp_path / "runs").exists()


def test_a_resume_may_give_an_object_anew_or_as_a_file_but_no_other_encoder(tmp_path):
    def encoder(name, width):
        return {"network.encoder": type(name, (torch.nn.Module,), {"width": width})}

    stored = config_of(cell()["make"], encoder("Mine", 1))
    (file := tmp_path / "line.py").write_text(CELL)
    for target in (cell()["Line"], f"{file}:make"):
        assert config_of(target, encoder("Mine", 2), stored).env.target != stored.env.target
    for target, settings in (("CartPole-v1", {}), (cell()["make"], encoder("Other", 1))):
        with pytest.raises(mqrl.BadInput, match="cannot change"):
            config_of(target, settings, stored)


def test_a_new_process_finds_an_encoder_by_its_name_and_an_environment_only_if_unchanged(monkeypatch):
    table = config_of(cell()["Line"], {"network.encoder": type("Mine", (), {"width": 1})}).table()
    objects._objects.clear(), objects._pickles.clear()
    main = vars(sys.modules["__main__"])
    monkeypatch.setitem(main, "Mine", type("Mine", (), {"width": 2}))
    monkeypatch.setitem(main, "Line", cell(CELL.replace("SIZE = 3", "SIZE = 4"))["Line"])
    recall(table)
    assert objects.held_object(table["network"]["encoder"]).width == 2
    with pytest.raises(mqrl.BadInput, match="given Line as a Python object"):
        objects.require_held(table)
    monkeypatch.setitem(main, "Line", cell()["Line"])
    recall(table)
    objects.require_held(table)


SCRIPT = """
import os, signal, sys
import mqrl, torch

class Mine(torch.nn.Module):
    class Settings(mqrl.Settings):
        width: int = 8

    def __init__(self, shapes, settings):
        super().__init__()
        self.dense = torch.nn.Linear(shapes["obs"][0], settings.width)

    def forward(self, obs):
        return self.dense(obs["obs"])

class Plain(mqrl.Trainer):
    class Settings(mqrl.AlgoSettings):
        weight: float = 1.0

    def learn(self, batch):
        self.descend(loss := batch.mean(-self.evaluate(batch).logp * batch.reward))
        return {"weight": self.settings.weight}

collectors = []

def outlast_a_collector(status):
    for worker in status["workers"]:
        if worker["role"] == "collector" and worker["rate"] and worker["pid"] not in collectors:
            collectors.append(worker["pid"])
            if len(collectors) == 1:
                os.kill(worker["pid"], signal.SIGKILL)
    return len(collectors) < 2

settings = {"network.encoder": Mine, "env.kwargs.goal": np.ones(2000), "algo.weight": 2}
settings["env.wrappers"] = [lambda env: gym.wrappers.TransformReward(env, lambda r: r * env.goal.sum())]
settings |= {"collector.backend": "torch", "collector.vector": "python", "eval.enabled": False}
if sys.argv[1:]:
    mqrl.load("line").act(np.zeros(3))
    options = {"debug": True, "callback": lambda status: False}
else:
    options = {"callback": outlast_a_collector}
result = mqrl.train(Line, algo=Plain, run="line", collectors=1, settings=settings, **options)
print(result.return_mean, mqrl.load("line").version == result.version)
print(mqrl.attach().history("train/weight")[1][-1])
"""


@pytest.mark.slow
def test_a_script_with_no_guard_trains_on_its_own_objects_and_none_is_stored(shell):
    (shell.folder / "script.py").write_text(CELL + SCRIPT)
    assert shell.spawn(sys.executable, "script.py").ends().out.split() == ["2000.0", "True", "2.0"]
    stored = b"".join(file.read_bytes() for file in (shell.folder / "runs").rglob("*") if file.is_file())
    assert b">:Line" in stored
    assert not [word for word in (b"cloudpickle", b"TransformReward", b"gAWV") if word in stored]

    (shell.folder / "script.py").write_text(f"# moved down\n{CELL}{SCRIPT}")
    again = shell.spawn(sys.executable, "script.py", "again").ends()
    assert "Resuming at" in again.err
    assert "changed" not in again.err
    assert shell.processes() == []


def test_a_host_without_the_object_is_told_to_use_a_file(cli):
    env = small_envs.Dice
    record_run("runs", "dice", "<0123abcd>:Dice", env.observation_space, env.action_space)
    for command in ("collector", "evaluator", "eval", "train"):
        ended = cli(command, "--run", "dice")
        assert ended.status == 2
        assert "mqrl init my_env.py:make --run NAME" in ended.err
    assert open_run(open_store("runs"), "dice")[1].revision == 1
