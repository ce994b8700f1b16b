"""What `--algo auto` chooses, and the defaults that follow from facts."""

import functools
import logging
from operator import attrgetter
from types import SimpleNamespace

import pytest
from gymnasium import spaces

from mqrl.algorithms import built_in
from mqrl.algorithms.interface import Fitted
from mqrl.config.tables import differences
from mqrl.envs.describe import describe
from mqrl.errors import BadInput
from mqrl.fleet import choosing, prepare
from mqrl.fleet.location import RunLocation
from mqrl.run.record import open_run
from mqrl.run.stored.start import _require_fit
from tests.support import awkward_envs
from tests.support.probing import probed
from tests.support.shell import NO_EVALUATOR, SMALL, settings

VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (84, 84, 3), "uint8")
BOX, DISCRETE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
COSTLY, CHEAP = (0.05, 0.0), (5e-4, 5e-4)  # seconds on the clock, and of CPU time
ENVS = awkward_envs.__file__


@functools.cache
def answer(target="tests.support.awkward_envs:Cue", **kwargs):
    return {**probed(target, **kwargs), "imported": []}


def pair():
    """The spaces of two agents, `a` and `b`."""
    return answer("tests.support.awkward_multiagent_envs:Pair", kind="Cue")["spaces"]


class Runs:
    """Records runs, with a probe that answers what the test says."""

    def __init__(self, folder):
        self.folder, self.probes = folder, 0

    def __call__(
        self, given=None, action=DISCRETE, step=COSTLY, *, obs=VECTOR, target="Own-v0", run="run", **found
    ):
        spec = describe(obs, action, None).to_json()

        def ask(_, orders):
            self.probes += 1
            envs = orders["config"]["collector"]["envs"]
            return {**answer(), "spaces": spec, "usual_step_s": step, "envs": envs, **found}

        place = RunLocation.of(run, None, self.folder)
        prepare.prepare(
            place, target, given or {}, SimpleNamespace(ask=ask, pause=lambda _: None), lambda: None
        )
        return open_run(place.store, run)[1]


@pytest.fixture
def record(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "mqrl")
    monkeypatch.setattr(choosing, "host_has_gpu", lambda: False)
    return Runs(tmp_path / "runs")


@pytest.mark.parametrize(
    ("action", "step", "device", "name"),
    [
        (DISCRETE, COSTLY, "cpu", "dqn"),
        (BOX, COSTLY, "cpu", "sac"),
        (DISCRETE, CHEAP, "cuda", "ppo"),
        (BOX, CHEAP, "cuda", "ppo"),
        (BOX, None, "cpu", "ppo"),
        (DISCRETE, (0.005, 0.0), "cpu", "dqn"),
        (BOX, (0.005, 0.0), "cpu", "ppo"),  # collectors overlap such waits, and sac's learner is slow
        (BOX, (0.005, 0.005), "cpu", "sac"),
        (BOX, (0.005, 0.0), "cuda", "sac"),
    ],
)
def test_a_replay_is_chosen_where_it_would_finish_sooner(record, caplog, action, step, device, name):
    new = record({"learner.device": device}, action, step)
    assert (new.config.algo.name, record.probes) == (name, 1)
    assert f"Chose {name}, as {new.origins['chosen']['algo.name']}." in caplog.messages
    assert ("costly" in new.origins["chosen"]["algo.name"]) == (name != "ppo")


@pytest.mark.parametrize("action", [DISCRETE, BOX])
@pytest.mark.parametrize(
    "found", [{}, {"apart": "they clash"}, {"vectorized": True, "fixes_envs": True, "envs": 3}]
)
def test_the_chosen_algorithm_has_the_settings_that_it_would_have_by_name(record, action, found):
    chosen = record({"stop.steps": 9000}, action, **found).config
    named = record({"stop.steps": 9000, "algo.name": chosen.algo.name}, action, run="named", **found).config
    assert chosen.replay
    assert differences(chosen.table(), named.table()) == {}


@pytest.mark.parametrize(("step", "name"), [((0.02, 0.0), "ppo"), ((0.2, 0.0), "dqn")])
def test_images_make_a_replay_wait_for_costlier_steps(record, step, name):
    assert record(step=step, obs=spaces.Box(0, 1, (8, 8, 3))).config.algo.name == name


@pytest.mark.parametrize(
    ("given", "more", "why"),
    [
        ({"network.memory": "gru"}, {}, "cannot train network.memory"),
        ({}, {"action": spaces.Box(-float("inf"), float("inf"), (1,))}, "needs bounded actions"),
        ({}, {"action": spaces.MultiDiscrete([2, 2])}, "no replay for such actions"),
        ({"eval.enabled": False, "stop.target_return": 9}, {}, "needs an evaluator"),
        ({"collector.envs": 4096, "collector.segment_steps": 512}, {}, "three segments"),
        ({"staleness.lockstep": True}, {}, "lockstep"),
        ({"algo.clip": 0.1}, {}, "algo.clip is a setting"),
        ({"network.log_std": -1}, {"action": BOX}, "network.log_std is a setting"),
        ({}, {"target": "ALE/Pong-v5"}, "has a preset"),
        (
            {"env.observation": {"kind": "box", "shape": [4]}, "env.action": {"kind": "discrete", "n": 2}},
            {"target": "external"},
            "gateway",
        ),
    ],
)
def test_costly_steps_get_ppo_where_a_replay_would_not_serve(record, given, more, why):
    new = record(given, **more)
    assert new.config.algo.name == "ppo"
    assert why in new.origins["chosen"]["algo.name"]


def test_no_time_is_printed_for_a_step_that_never_ended(record):
    why = record(step=(10.0, 0.0), steps=0).origins["chosen"]["algo.name"]
    assert why.startswith("steps are costly (none ended in the probe)")


def test_a_replay_that_is_too_large_for_the_memory_is_not_chosen(record, monkeypatch):
    monkeypatch.setattr("mqrl.training.host.memory_bytes", lambda: 10**8)
    new = record(step=(5.0, 5.0), obs=IMAGE)
    assert (new.config.algo.name, "GB" in new.origins["chosen"]["algo.name"]) == ("ppo", True)


@pytest.mark.parametrize(
    ("given", "replay"), [({}, False), ({"policies.all": {"agents": "*", "algo": {"n_steps": 2}}}, True)]
)
def test_several_agents_get_ppo_unless_a_setting_asks_for_a_replay(record, given, replay):
    new = record(given, spaces=pair())
    assert new.config.algo.name == ("dqn" if replay else "ppo")


@pytest.mark.parametrize(("action", "name"), [(DISCRETE, "dqn"), (BOX, "sac")])
def test_a_setting_of_replays_decides_even_for_a_preset_with_cheap_steps(record, action, name):
    given = {"network.log_std": 0, "algo.replay_steps": 50_000}
    assert record(given, action, CHEAP, target="ALE/Pong-v5").config.algo.name == name


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"algo.clip": 0.1, "algo.n_steps": 2},
            "algo.clip is a setting of ppo, and algo.n_steps one of sac or dqn",
        ),
        (
            {"algo.n_steps": 2, "algo.noisy": True, "algo.critics": 1},
            "algo.noisy is a setting of dqn, and algo.critics",
        ),
        ({"algo.critics": 1}, "sac needs Box actions"),
        ({"algo.directions": 4}, "It belongs to --algo ars"),
        ({"algo.name": "atuo"}, "Did you mean 'auto'"),
    ],
)
def test_settings_that_leave_nothing_to_choose_are_refused(record, given, message):
    with pytest.raises(BadInput, match=message):
        record(given)


@pytest.mark.parametrize("line", ['algo.name = "auto"', ""])
def test_a_resume_never_chooses_again(record, tmp_path, caplog, monkeypatch, line):
    file = tmp_path / "run.toml"
    file.write_text('env.target = "Own-v0"\nalgo.name = "Auto"')
    first = record(action=BOX, target=str(file))
    file.write_text(f'env.target = "Own-v0"\n{line}')
    monkeypatch.setattr(choosing, "host_has_gpu", lambda: True)
    caplog.clear()
    assert record(action=BOX, step=CHEAP, target=str(file)).config == first.config
    assert caplog.messages == []
    again = record({"env.kwargs.wind": 1}, BOX, CHEAP, target=str(file))  # which is probed again
    assert (again.config.algo, again.config.network) == (first.config.algo, first.config.network)
    assert (record.probes, again.origins["chosen"]) == (2, first.origins["chosen"])


@pytest.mark.parametrize(
    ("device", "sees_one", "wide"),
    [("cuda", False, True), ("auto", True, True), ("auto", False, False), ("cpu", True, False)],
)
def test_sac_is_wider_where_the_learner_will_have_a_gpu(record, monkeypatch, device, sees_one, wide):
    monkeypatch.setattr(choosing, "host_has_gpu", lambda: sees_one)
    new = record({"algo.name": "sac", "learner.device": device}, BOX)
    on_a_cpu = record({"algo.name": "sac", "learner.device": "cpu"}, BOX, run="cpu")
    assert (new.config.network.hidden[0] > on_a_cpu.config.network.hidden[0]) == wide


@pytest.mark.parametrize(
    ("given", "step", "start"),
    [
        ({}, COSTLY, (5000, 2)),
        ({"stop.steps": 400}, COSTLY, (200, 0.2)),
        ({"stop.steps": 2000}, COSTLY, (500, 0.2)),
        ({"stop.steps": 6000}, COSTLY, (600, 0.24)),
        ({"algo.replay_steps": 20_000}, COSTLY, (2000, 0.8)),
        ({}, (0.5, 0.0), (1200, 0.48)),
        ({"algo.samples_per_step": 64}, COSTLY, (5000, 0.5)),
        ({"algo.lr": 3e-5}, COSTLY, (5000, 0.2)),
    ],
)
def test_sac_starts_as_slowly_as_the_run_can_afford(record, given, step, start):
    algo = record({"algo.name": "sac", **given}, BOX, step).config.algo
    assert (algo.warmup_steps, algo.temperature) == start


def test_sac_has_no_slow_start_from_trained_weights(record, fits):
    record({"algo.name": "sac"}, BOX, run="source")
    new = record(fits, BOX)
    assert new.config.algo.warmup_steps == 1000
    assert "algo.temperature" not in new.origins["chosen"]


@pytest.mark.parametrize(
    ("given", "action", "key", "value"),
    [
        ({"algo.name": "sac", "algo.loss": "huber"}, BOX, "algo.atoms", 1),
        ({"algo.name": "dqn", "algo.target_tau": 1}, DISCRETE, "algo.target_every_minibatches", 100),
        ({"stop.steps": 1000}, DISCRETE, "algo.warmup_steps", 500),
        ({"algo.name": "ppo", "algo.batch_steps": 512}, BOX, "collector.segment_steps", 32),
    ],
)
def test_a_default_gives_way_to_a_setting_that_it_would_undo(record, given, action, key, value):
    assert attrgetter(key)(record(given, action).config) == value


@pytest.mark.parametrize(("device", "samples"), [("cpu", 32), ("cuda", 256)])
def test_sac_trains_less_on_images_unless_it_has_a_gpu(record, device, samples):
    given = {"algo.name": "sac", "algo.replay_steps": 1000, "learner.device": device}
    assert record(given, BOX, obs=IMAGE).config.algo.samples_per_step == samples


@pytest.mark.parametrize("name", ["dqn", "rainbow"])
def test_images_are_trained_on_half_as_often_as_vectors(record, name):
    seen = {"vector": (VECTOR, {}), "image": (IMAGE, {}), "flat": (IMAGE, {"network.encoder": "mlp"})}
    given = {"algo.name": name, "algo.replay_steps": 1000}
    runs = [record(given | own, obs=obs, run=run) for run, (obs, own) in seen.items()]
    assert [run.config.algo.samples_per_step for run in runs] == [32, 16, 32]


@pytest.mark.parametrize(
    ("name", "obs", "steps", "rate"),
    [
        ("dqn", VECTOR, 1000, 64),
        ("dqn", VECTOR, 80_000, 40),
        ("dqn", VECTOR, 10**6, 32),
        ("dqn", IMAGE, 1000, 16),
        ("rainbow", VECTOR, 1000, 32),
    ],
)
def test_a_short_run_learns_more_from_each_step_where_that_is_cheap(record, name, obs, steps, rate):
    new = record({"algo.name": name, "algo.replay_steps": 1000, "stop.steps": steps}, obs=obs)
    assert new.config.algo.samples_per_step == rate


@pytest.mark.parametrize(
    ("every", "given", "tau"),
    [(1, {}, 0.02), (10, {}, 0.2), (1000, {}, 1), (9, {"algo.target_tau": 0.5}, 0.5)],
)
def test_a_target_network_that_moves_seldom_moves_further(record, every, given, tau):
    new = record({"algo.name": "dqn", "algo.target_every_minibatches": every, **given})
    assert new.config.algo.target_tau == tau


@pytest.fixture
def fitting(monkeypatch):
    """Gives impala defaults that follow from the budget and the spaces."""

    def fitted(self, facts):
        width, gamma = facts.spec.logits, 1 - 1 / (facts.steps or 2)
        return {
            "network.hidden": Fitted([width], "it has so many actions"),
            "algo.gamma": Fitted(gamma, "of the budget"),
        }

    monkeypatch.setattr(built_in("impala"), "fitted_defaults", fitted)
    return {"algo.name": "impala", "stop.steps": 4}


def test_a_fitted_default_is_printed_and_lies_below_the_users_settings(record, fitting, caplog):
    config = record(fitting | {"algo.gamma": 0.5}).config
    assert (config.network.hidden, config.algo.gamma) == ([3], 0.5)
    chosen = [line for line in caplog.messages if line.startswith("Chose")]
    assert chosen == ["Chose network.hidden = [3], as it has so many actions."]


@pytest.fixture
def preset(tmp_path, monkeypatch):
    """A target whose preset sets the network's width."""
    (tmp_path / "own.toml").write_text('match = ["Known-v0"]\nall.network.hidden = [5]')
    monkeypatch.setattr("mqrl.run.configure.PRESETS", tmp_path)
    return "Known-v0"


def test_a_fitted_default_lies_below_a_preset(record, fitting, preset):
    new = record(fitting, target=preset)
    assert (new.config.network.hidden, list(new.origins["chosen"])) == ([5], ["algo.gamma"])


def test_a_dropped_line_goes_back_to_the_default_that_was_fitted_at_first(record, fitting, tmp_path):
    file = tmp_path / "run.toml"
    file.write_text('env.target = "Own-v0"\nalgo.gamma = 0.5')
    record(fitting, target=str(file))
    file.write_text('env.target = "Own-v0"')
    assert record(fitting | {"stop.steps": 10}, target=str(file)).config.algo.gamma == 0.75


@pytest.fixture
def fits(monkeypatch):
    """Checks that the weights of a run's source would fit it, without any being trained."""

    def starting_weights(store, new):
        _require_fit("source", open_run(store, "source")[1].policy(), new.policy())

    monkeypatch.setattr(prepare, "starting_weights", starting_weights)
    return {"start.run": "source"}


@pytest.mark.parametrize(
    ("source", "given", "name"),
    [
        ("sac", {}, "sac"),
        ("td3", {"algo.noise_scale": 0.1}, "td3"),
        ("impala", {}, "impala"),
        ("impala", {"algo.clip": 0.1}, "ppo"),
    ],
)
def test_a_run_keeps_the_algorithm_and_the_default_width_of_the_one_that_it_starts_from(
    record, fits, source, given, name
):
    theirs = record({"algo.name": source, "learner.device": "cuda"}, BOX, run="source").config
    ours = record(fits | given, BOX, CHEAP).config
    assert (ours.algo.name, ours.network) == (name, theirs.network)


def test_the_sources_shape_lies_over_a_preset_and_a_fitted_default(record, fits, preset, caplog):
    shape = {"network.hidden": [7], "network.activation": "tanh", "algo.critics": 3}
    theirs = record({"algo.name": "sac", "algo.gamma": 0.5, **shape}, BOX, run="source").config
    ours = record(fits | {"learner.device": "cuda"}, BOX, target=preset).config
    assert (ours.network, ours.algo.critics) == (theirs.network, 3)
    assert ours.algo.gamma != 0.5
    assert "Chose network.hidden = [7], as the run starts from the weights of 'source'." in caplog.messages


def test_a_run_centers_its_pictures_if_the_one_that_it_starts_from_did(record, fits):
    camera = spaces.Box(0, 255, (40, 40, 3), "uint8")
    record({"algo.name": "ppo", "network.image_scale": "centered"}, obs=camera, run="source")
    assert record(fits, obs=camera).config.network.image_scale == "centered"


def test_a_shape_that_the_user_gives_is_not_replaced(record, fits):
    record({"network.hidden": [7]}, run="source")
    with pytest.raises(BadInput, match=r"network.hidden: \[7\] -> \[9\]"):
        record(fits | {"network.hidden": [9]})


@pytest.mark.parametrize(
    ("given", "hidden"),
    [
        ({"start.run": "source"}, {"a": [7], "b": [9]}),
        ({"policies.a.start": {"run": "source", "policy": "b"}}, {"a": [9], "b": None}),
    ],
)
def test_each_policy_takes_the_shape_of_the_one_that_it_starts_from(record, monkeypatch, given, hidden):
    monkeypatch.setattr(prepare, "starting_weights", lambda *_: None)
    policies = {"policies.a.frozen": False, "policies.b.frozen": False}
    shapes = {"network.hidden": [7], "policies.b.network.hidden": [9]}
    record(policies | shapes, spaces=pair(), run="source")
    usual = record(policies, spaces=pair(), run="usual").config.network.hidden
    new = record(policies | given, spaces=pair())
    assert {name: entry.config.network.hidden for name, entry in new.policies.items()} == {
        name: widths or usual for name, widths in hidden.items()
    }


def test_an_archive_to_start_from_needs_a_replay(record, monkeypatch):
    monkeypatch.setattr(prepare, "starting_archive", lambda *_: None)
    assert record({"start.archive": "source"}, step=CHEAP).config.algo.name == "dqn"


@pytest.mark.slow
def test_config_prints_what_init_records_and_a_remote_simulator_gets_a_replay(shell):
    shell.env["CUDA_VISIBLE_DEVICES"] = ""
    words = [f"{ENVS}:Uneven", *settings("collector.vector=python")]
    started = shell.run("init", *words, "--json")
    assert started.json["algo"] == "dqn"
    assert "Chose dqn, as steps are costly" in started.err
    assert shell.run("config", *words, "--json").json == shell.run("config", "--json").json


@pytest.mark.slow
@pytest.mark.parametrize(("sleeps", "name"), [("true", "dqn"), ("false", "ppo")])
def test_check_and_train_choose_alike_with_sleeps_and_without(shell, sleeps, name):
    words = [f"{ENVS}:Uneven", *SMALL, *settings(f"env.kwargs.sleeps={sleeps}")]
    assert f"Chose {name}, as steps are" in shell.run("check", *words).out
    assert shell.run("train", *words, *NO_EVALUATOR, "--steps", 64, "--json").json["algo"] == name


def test_config_still_prints_where_the_environment_cannot_start(shell):
    printed = shell.run("config", f"{ENVS}:Uneven", *settings("env.kwargs.typo=1"), "--json")
    assert printed.json["algo"]["name"] == "ppo"
    assert "lack the choices that follow from the probe" in printed.err


@pytest.mark.parametrize(
    ("given", "action", "obs", "epochs", "gamma"),
    [
        ({}, DISCRETE, VECTOR, 4, 0.99),
        ({"stop.steps": 249_999}, BOX, VECTOR, 8, 0.99),
        ({"stop.steps": 250_000}, BOX, VECTOR, 8, 0.995),
        ({"stop.steps": 250_000}, spaces.Tuple([BOX, DISCRETE]), VECTOR, 4, 0.995),
        ({"stop.steps": 250_000}, BOX, IMAGE, 4, 0.99),
        ({"stop.steps": 250_000}, DISCRETE, spaces.Box(0, 1, (10, 10, 4)), 2, 0.99),
        ({}, BOX, spaces.Box(0, 1, (10, 10, 4)), 4, 0.99),
        ({"stop.steps": 250_000, "network.memory": "gru"}, BOX, VECTOR, 4, 0.99),
    ],
)
def test_ppo_is_fitted_to_its_network_its_actions_and_its_budget(record, given, action, obs, epochs, gamma):
    algo = record(given, action, CHEAP, obs=obs).config.algo
    assert (algo.name, algo.epochs, algo.gamma) == ("ppo", epochs, gamma)
