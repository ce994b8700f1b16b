import codecs
import json
import re
import sys

import pytest
import tomli_w

from mqrl.config.tables import differences, flatten, parse_assignments, read_toml
from mqrl.errors import BadInput
from mqrl.run import configure as loading
from mqrl.run.configure import load_config, stored_config, with_local_settings
from tests.support.parts import SETTINGS as BUILT_IN

FILE = """\
# Pendulum, for the café's cluster
seed = 7
[env]
target = "Pendulum-v1"
kwargs = { g = 9.81, kind = "linear" }
[algo]
gamma = 0.95
lr = { kind = "linear", start = 3e-4, steps = 1_000 }
"""


def load(*assignments, target="Plain-v0", stored=None):
    return load_config(str(target), parse_assignments(assignments), stored)


def refused(message):
    return pytest.raises(BadInput, match=re.escape(message))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my run.toml").write_text(FILE, encoding="utf-8")
    return tmp_path / "my run.toml"


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("algo.lrr=1", "There is no setting 'algo.lrr'. Did you mean 'algo.lr'?"),
        ("algo.batch-steps=5", "Did you mean 'algo.batch_steps'?"),
        ("Algo.LR=1", "Did you mean 'algo.lr'?"),
        ("lr=1", "Did you mean 'algo.lr'?"),
        ("gama=1", "Did you mean 'algo.gamma'?"),
        ("hiden=[1]", "Did you mean 'network.hidden'?"),
        ("colector.envs=3", "Did you mean 'collector.envs'?"),
        ("collector.env=3", "Did you mean 'collector.envs'?"),
        ("learner.max_lag=3", "Did you mean 'staleness.max_lag'?"),
        ("env.wrappers=[{name='A', kwarg={a=1}}]", "Did you mean 'env.wrappers.kwargs'?"),
        ("env.wrappers=[{name='A', kwarg=1}]", "Did you mean 'env.wrappers.kwargs'?"),
        ("algo.name=impla", "There is no algorithm 'impla'. Did you mean 'impala'?"),
        ("network.memory=lstn", "Did you mean 'lstm'?"),
        ("network.encoder=resnt", "Did you mean 'resnet'?"),
        ("network.options.depth=1", "The encoder takes no options."),
        ("algo=ppo", "Write algo.name = 'ppo'"),
        ("algo.gamma=1.5", "algo.gamma = 1.5: should be less than or equal to 1"),
        ("algo.gamma=0,99", "algo.gamma = '0,99': should be a plain number"),
        ("algo.lr=-1", "algo.lr = -1: should be greater than or equal to 0"),
        ("algo.lr=true", "should be a number"),
        ("algo.lr=none", "should be a number or a schedule"),
        ("algo.lr=nan", "cannot be stored"),
        ("collector.envs=1.5", "collector.envs = 1.5"),
        ("stop.steps=1,000", "should be a plain number"),
        ("stop.steps=1e30", "is too large"),
        ("network.hidden=64,64", "should be a list, in brackets: [64,64]"),
        ("env.wrappers=ClipAction", "in brackets: ['ClipAction']"),
        ("env.wrappers=[ClipAction]", "Strings inside it need quotes"),
        ("network.hidden=[true]", "should be a list of numbers"),
        ("import_dirs=3", "should be a list of folders"),
        ("env.kwargs.day=2024-01-01", "cannot be stored"),
        ("algo.lr", "--set takes KEY=VALUE"),
        ("algo.lr=", "--set takes KEY=VALUE"),
        pytest.param("seed=" + "1" * 5000, "seed = ", id="5000 digits"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(typed, message):
    with refused(message) as caught:
        load(typed)
    assert caught.value.exit_status == 2


def test_a_key_of_another_algorithm_names_its_owner():
    with refused("There is no setting 'algo.clip'. It belongs to --algo ppo."):
        load("algo.name=impala", "algo.clip=0.1")
    with refused("There is no setting 'algo.tau'. Choose from: name, gamma"):
        load("algo.name=impala", "algo.tau=0.1")


@pytest.mark.parametrize(
    ("key", "value", "spellings"),
    [
        ("algo.lr", 0.0003, ["3e-4", "3E-4", "0.0003", ".0003", "'3e-4'", " 3.0e-04 "]),
        (
            "stop.steps",
            1_000_000,
            ["1e6", "1_000_000", "1000000", "1000000.0", "1.0E+6", "'1e6'", "01000000"],
        ),
        ("stop.target_return", -200.0, ["-200", "-2e2", "-200.", "\N{MINUS SIGN}200"]),
        ("algo.name", "impala", ["IMPALA", "Impala", "' impala '"]),
        ("network.memory", "none", ["None", "NONE"]),
        ("network.encoder", "resnet", ["ResNet"]),
        ("network.hidden", [100, 32], ["[100,32]", "[1e2, 32,]", "['1e2', '32']"]),
        ("network.normalize_obs", False, ["false", "False", "off", "no", "0"]),
        ("collector.count", None, ["auto", "AUTO"]),
        ("staleness.max_age_s", None, ["none", "None"]),
        ("env.kwargs.map", "8x8 #2", ["8x8 #2", '"8x8 #2"']),
        ("env.kwargs.url", "a=b", ["a=b"]),
    ],
)
def test_values_are_read_as_people_type_them(key, value, spellings):
    for text in spellings:
        found = flatten(load(f"{key}={text}").table())[key]
        assert (found, type(found)) == (value, type(value)), text


def test_options_that_arrive_as_text_are_read_the_same():
    config = load_config("Plain-v0", {"stop.steps": "1e6", "seed": "9007199254740993"})
    assert (config.stop.steps, config.seed) == (1_000_000, 2**53 + 1)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.encode("utf-16"),
        FILE.rstrip().replace(" = ", "\t=\t").encode(),
    ],
    ids=["bom", "crlf", "bom and crlf", "cr", "utf-16", "tabs"],
)
def test_a_file_means_the_same_however_it_was_saved(file, data):
    clean = load(target=file)
    assert (clean.seed, clean.algo.gamma) == (7, 0.95)
    file.write_bytes(data)
    assert load(target=file) == clean


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (FILE.encode("cp1252"), "is not UTF-8 text at line 1"),
        (FILE.replace("seed = ", "seed =\N{NO-BREAK SPACE}").encode(), "seed = 7\nIt has a no-break space"),
        (FILE.replace('"Pendulum-v1"', "“Pendulum-v1”").encode(), "left double quotation mark"),
        (FILE.replace('"Pendulum-v1"', "Pendulum-v1").encode(), "target = Pendulum-v1\nText needs quotes"),
        (FILE.replace("Pendulum-v1", r"C:\sims\a.py:make").encode(), "Put a path in single quotes"),
        (f"```toml\n{FILE}```".encode(), "line 1, column 1).\n  ```toml"),
        (FILE.replace("target", "traget").encode(), "Did you mean 'env.target'?"),
        (b'target = "CartPole-v1"', "Did you mean 'env.target'?"),
        (b"", "names no environment"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (b"#" * (2**20 + 1), "over 1 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_the_cause(file, data, message):
    file.write_bytes(data)
    with refused(message):
        load(target=file)


def test_a_file_is_found_under_the_home_folder_and_a_missing_one_is_named(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    assert load(target="~/my run.toml ") == load(target=file)
    with refused(f"Cannot read the config {file.parent}/other.toml"):
        load(target="~/other.toml")
    with refused("Cannot read the config"):
        load(target="~no such user/other.toml")
    with refused("TARGET is empty"):
        load(target=" ")


def test_set_beats_the_file_which_beats_the_preset_which_beats_the_defaults(file, tmp_path, monkeypatch):
    (presets := tmp_path / "presets").mkdir()
    (presets / "pendulum.toml").write_text(
        'match = ["Pendulum-v*"]\n'
        "[all]\nseed = 1\nalgo = {gamma = 0.1, epochs = 11, minibatches = 12}\n"
        "[impala-ppo.algo]\nepochs = 15\nvalue_weight = 16\n"
        "[ppo.algo]\nepochs = 13\n[impala.algo]\nepochs = 14\n"
    )
    monkeypatch.setattr(loading, "PRESETS", presets)
    config = load("seed=2", target=file)
    assert (config.seed, config.algo.gamma, config.algo.epochs, config.algo.minibatches) == (2, 0.95, 13, 12)
    assert (config.algo.clip, config.algo.value_weight) == (BUILT_IN["ppo"]().clip, 16)
    assert load("algo.name=IMPALA", target=file).algo.epochs == 14
    assert load("env.target=Other-v0", target=file).algo.epochs == BUILT_IN["ppo"]().epochs
    assert load("seed=2", "seed=3").seed == 3


def test_staleness_defaults_come_from_the_algorithm_and_yield_to_the_user(monkeypatch):
    monkeypatch.setattr(BUILT_IN["impala"], "defaults", {"staleness": {"max_lag": 77}})
    assert load("algo.name=impala").staleness.max_lag == 77
    assert load("algo.name=impala", "staleness.max_lag=5").staleness.max_lag == 5


def test_one_key_of_a_table_can_be_set_without_losing_the_others(file):
    assert load("env.kwargs.kind=constant", target=file).env.kwargs == {"g": 9.81, "kind": "constant"}
    lr = load("algo.lr.kind=cosine", "algo.lr.end=1e-5", target=file).table()["algo"]["lr"]
    assert lr == {"kind": "cosine", "start": 3e-4, "end": 1e-5, "steps": 1000}


def test_a_schedule_of_another_family_replaces_the_one_below(file):
    assert load("algo.lr={kind='piecewise', points=[[0, 2]]}", target=file).algo.lr.at(5) == 2
    assert load("algo.lr=3", target=file).algo.lr.at(5000) == 3


@pytest.mark.parametrize("algo", BUILT_IN)
@pytest.mark.parametrize("preset", sorted(loading.PRESETS.glob("*.toml")), ids=lambda file: file.stem)
def test_every_preset_is_valid_takes_effect_and_sets_no_limit(preset, algo):
    table = read_toml(preset)
    wanted = flatten(table.get("all", {}))
    for group in (key for key in table if key not in ("match", "all")):
        assert set(group.split("-")) <= BUILT_IN.keys()
        wanted |= flatten(table[group]) if algo in group.split("-") else {}
    for pattern in table["match"]:
        config = load(f"algo.name={algo}", target=re.sub(r"\[(.).*?\]", r"\1", pattern).replace("*", "1"))
        assert set(config.stop.model_dump().values()) == {None}
        found = flatten(config.table())
        for key in wanted.keys() & found.keys() - {"env.wrappers"}:
            assert found[key] == wanted[key] or (found[key] is None and wanted[key] in ("auto", "none")), key


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["publish.every_updates=5", "staleness.max_lag=3"], "raise max_lag to 4 or more"),
        (["publish.every_updates=2", "staleness.lockstep=true"], "lockstep needs publish.every_updates = 1"),
        (["staleness.max_reuse=0"], "staleness.max_reuse = 0"),
        (["collector.count=0"], "collector.count = 0"),
    ],
)
def test_settings_that_would_deadlock_are_refused(typed, message):
    with refused(message):
        load(*typed)


@pytest.mark.parametrize("lag", range(5))
def test_collectors_may_run_far_enough_ahead_to_reach_the_next_version(lag):
    for every in range(1, lag + 2):
        assert (
            every - 1 <= load(f"staleness.max_lag={lag}", f"publish.every_updates={every}").run_ahead <= lag
        )


@pytest.mark.parametrize("algo", BUILT_IN)
def test_a_config_survives_the_store_and_a_toml_file(file, algo):
    undiscounted = ["algo.gamma=1"] if algo == "alphazero" else []
    config = load(f"algo.name={algo}", "env.wrappers=['ClipAction']", *undiscounted, target=file)
    assert stored_config(json.loads(json.dumps(config.table()))) == config
    file.write_text(tomli_w.dumps(config.model_dump(mode="json", exclude_none=True)))
    assert load(target=file) == config


def test_a_resume_keeps_what_is_not_mentioned_but_for_limits():
    stored = load("algo.name=impala", "algo.gamma=0.5", "collector.envs=3", "stop.steps=100")
    resumed = load("collector.envs=4", stored=stored)
    changes = differences(stored.table(), resumed.table())
    assert changes == {"collector.envs": "3 -> 4", "stop.steps": "100 -> none"}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("network.hidden=[8, 8]", "network.hidden: [4] -> [8, 8]"),
        ("network.memory=gru", "network.memory: 'none' -> 'gru'"),
        ("algo.name=impala", "algo.name: 'ppo' -> 'impala'"),
        ("env.target=Other-v0", "env.target: 'Plain-v0' -> 'Other-v0'"),
        ("staleness.lockstep=true", "staleness.lockstep: False -> True"),
    ],
)
def test_a_change_that_cannot_apply_on_resume_is_refused(typed, message):
    stored = load("network.hidden=[4]")
    assert load("network.hidden=[4]", "algo.name=PPO", stored=stored) == stored
    with refused(f"cannot change once a run is recorded:\n  {message}"):
        load(typed, stored=stored)


def test_a_collector_may_differ_in_how_it_works_but_not_in_what_it_makes():
    config = load("env.kwargs.size=3")
    assert with_local_settings(config, {"collector.recycle_mb": "500"}).collector.recycle_mb == 500
    with refused("env.kwargs.size: 3 -> 4"):
        with_local_settings(config, {"env.kwargs.size": 4})


def test_a_file_beside_the_config_is_found_from_any_folder(file, tmp_path_factory, monkeypatch):
    (file.parent / "sim.py").touch()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert load("env.target=sim.py:make", target=file).env.target == f"{file.parent}/sim.py:make"
    with refused(f"There is no file 'sin.py'. Looked for {file.parent}/sin.py and "):
        load("env.target=sin.py:make", target=file)
    with refused("Write sim.py:NAME"):
        load(target="sim.py")


def test_a_users_algorithm_has_typed_settings_of_its_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from typing import Literal\nimport mqrl\n"
        "class Mine:\n    class Settings(mqrl.AlgoSettings):\n"
        "        optimiser: Literal['SGD', 'Adam'] = 'SGD'\n"
        "        norm: Literal['L1', 'L2'] | None = None\n"
        "        warm_up: int = 0\n"
    )
    name = f"algo.name={tmp_path}/mine.py:Mine"
    config = load(name, "algo.optimiser=Adam", "algo.norm=l2", "algo.warm_up=1e3")
    assert (config.algo.optimiser, config.algo.norm, config.algo.warm_up) == ("Adam", "L2", 1000)
    stored = stored_config(config.table())
    assert stored.table() == config.table()
    assert load(stored=stored) == config
    with refused("Did you mean 'algo.warm_up'?"):
        load(name, "algo.warmup=1")
    with refused("has no 'Mien'. Did you mean 'Mine'?"):
        load(name.replace(":Mine", ":Mien"))
    with refused("There is no module 'no_such_module'. Looked in"):
        load("algo.name=no_such_module:Mine")
