"""What the probe finds, and what `train`, `init` and `check` make of it."""

import itertools
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from mqrl.checks.random_play import PlaySummary, Timestep, random_play
from mqrl.config.sections import EnvSettings
from mqrl.envs.gymnasium import PythonBatch
from mqrl.wire.spaces import EnvSpec
from tests.support import awkward_envs as faults
from tests.support import awkward_multiagent_envs
from tests.support.probing import cartpole_probed, probed
from tests.support.shell import balances, settings

FAULTS = faults.__file__


@pytest.fixture(autouse=True)
def _no_traces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faults.WORLD.clear()


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        ("Cue", None),
        ("GlobalDraws", None),
        ("EarlyGlitch", None),
        ("ClearedReward", None),
        ("SharedWorld", "copies disturb each other"),
        ("OncePerProcess", "the simulator is already connected"),
        ("Unseeded", "there is no telling"),
        ("SharedGoal", "change the global WORLD"),
        ("Slow", "too slow to tell"),
    ],
)
def test_copies_share_a_process_only_where_that_is_seen_to_be_safe(kind, why):
    found = probed(f"tests.support.awkward_envs:{kind}")
    assert why in found["apart"] if why else found["apart"] is None
    assert 0 < found["steps"] <= (6 if kind == "Slow" else 200)


def test_copies_of_an_environment_with_several_agents_are_tried_too():
    assert probed("tests.support.awkward_multiagent_envs:Pair", kind="MethodMask")["apart"] is None
    assert "disturb" in probed("tests.support.awkward_multiagent_envs:Pair", kind="SharedWorld")["apart"]


def test_a_step_is_timed_on_the_clock_and_in_cpu_time_and_a_known_id_is_not_played():
    wall_s, cpu_s = probed("tests.support.awkward_envs:Slow")["step_s"]
    assert cpu_s < 0.3 <= wall_s
    assert probed("CartPole-v1")["steps"] == 0


@pytest.mark.parametrize(
    ("steps", "usual_s"),
    [
        ([(0.001, 0.001, False)] * 97 + [(0.5, 0.001, False)] * 3, (0.001, 0.001)),  # a busy host
        ([(9.0, 9.0, False), (0.001, 0.001, False)], (0.001, 0.001)),  # a first call that compiles
        ([(0, 0, False)] + ([(0, 0, False)] * 9 + [(0.5, 0, True)]) * 3, (0.05, 0)),  # a slow reset
        ([(0, 0, False)] + ([(0, 0, False)] * 9 + [(0.5, 0.5, False)]) * 3, (0.05, 0.05)),  # rare, heavy work
        ([(0.001, 0.06, False)] * 9, (0.001, 0.001)),  # threads that spin
        ([(2.0, 0, False)], (2.0, 0)),
    ],
)
def test_a_steps_usual_cost_counts_the_simulators_time_and_not_the_hosts(steps, usual_s):
    summary = PlaySummary(EnvSpec.from_json(cartpole_probed()["spaces"]), 1)
    summary.add(Timestep([]))
    for wall_s, cpu_s, ended in steps:
        summary.add(Timestep([], [0.0], [0.0] * ended, (wall_s, cpu_s, 0.0)))
    assert summary.usual_step_s == pytest.approx(usual_s)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="only Linux counts the wait for a core")
def test_the_wait_for_a_core_does_not_make_even_the_only_timed_step_look_costly():
    class Yielding(faults.Cue):
        def step(self, action):
            until = time.monotonic() + 0.1
            while time.monotonic() < until:
                os.sched_yield()
            return super().step(action)

    envs, cores = PythonBatch([Yielding()], EnvSettings(target=""), lambda: None), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    try:
        timesteps = list(itertools.islice(random_play(envs, 0), 2))
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()
    summary = PlaySummary(envs.spec, 1)
    for timestep in timesteps:
        summary.add(timestep)
    assert summary.step_s[0] >= 0.1
    assert summary.usual_step_s[0] < 0.6 * summary.step_s[0]


@pytest.mark.parametrize("fault", ["raises", "dies", pytest.param("stalls", marks=pytest.mark.slow)])
def test_a_simulator_that_fails_in_the_probes_play_is_still_recorded(shell, fault):
    ended = shell.run("init", f"{FAULTS}:Fragile", *settings(f"env.kwargs.fault={fault}"))
    assert (
        "step 7 of the probe failed (ZeroDivisionError" if fault == "raises" else "crashed or stalled"
    ) in ended.err
    assert "Chose ppo, as steps are cheap" in ended.err  # by those before the fault


@pytest.mark.slow
def test_a_typo_in_step_shows_its_traceback_and_a_mended_file_gets_its_copies_back(shell):
    shutil.copy(FAULTS, shell.folder)
    for body, status, copies in (
        ("self.typo", 1, None),
        ("SharedWorld.pay(self, action)", 0, 1),
        ("1.0 * (action == self.cue)", 0, 16),
    ):
        parent = "Cue" if copies == 16 else "SharedWorld"
        text = f"from awkward_envs import *\nclass Own({parent}):\n    def pay(self, action): return {body}\n"
        (shell.folder / "own.py").write_text(text)
        ended = shell.run("init", "own.py:Own", "--run", "r", "--algo", "a3c", status=status)
        if status:
            assert "no attribute 'typo'" in ended.err
        else:
            assert (shell.open()[1].config.collector.envs, shell.open()[1].config.batch_size) == (copies, 512)


def test_a_user_who_knows_better_can_keep_copies_together():
    assert probed("tests.support.awkward_envs:Unseeded", {"collector.vector": "python"})["apart"] is None


@pytest.mark.parametrize("fate", ["dies", pytest.param("hangs", marks=pytest.mark.slow)])
def test_a_second_copy_that_takes_the_process_with_it_is_kept_apart_and_the_choice_is_recorded(shell, fate):
    ended = shell.run("init", f"{FAULTS}:SecondCopy", "--algo", "a3c", *settings(f"env.kwargs.fate={fate}"))
    assert "each copy gets a process of its own, as a second copy in the same process crashed" in ended.err
    record = shell.open()[1]
    assert (record.config.collector.vector, record.config.collector.envs) == ("process", 1)
    assert record.config.batch_size == 512  # as with 16 copies
    assert "crashed or hung" in record.spec.probed["apart"]


@pytest.mark.parametrize(
    ("kind", "text"),
    [("OffByOne", "observation is 2, outside [0, 1]"), ("MinusInfinity", "the reward is -inf")],
)
def test_an_environment_whose_steps_are_never_fit_is_refused_before_a_run_is_recorded(shell, kind, text):
    assert text in shell.run("train", f"{FAULTS}:{kind}", status=1).err
    assert not list(shell.folder.glob("runs/*/config"))


@pytest.mark.slow
def test_a_run_whose_data_turns_unfit_saves_and_stops_with_the_reason(shell):
    ended = shell.run("train", f"{FAULTS}:LateNan", "--collectors", 1, status=1)
    assert "could use none of the last" in ended.err
    assert "the field 'reward' has a NaN or infinite value: nan" in ended.err
    assert "Traceback" not in ended.err
    status = shell.status()
    assert (status["steps"]["consumed"], status["steps"]["lost"], balances(status)) == (4096, 0, True)
    shell.falls_silent()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("SharedWorld", "each copy gets a process of its own, as copies disturb each other"),
        ("OncePerProcess", "each copy gets a process of its own"),
        ("MethodMask", "masks come from action_masks()"),
        ("TextBeside", "left out, as no network can take it: observation['mission'] (Text)"),
        ("LooseTable", "copies can share a process"),
        ("EarlyGlitch", "At step 7, observation[0] is 1e+06, outside [0, 1]"),
        ("OneNan", "Quarantined a segment"),
    ],
)
def test_the_command_trains_it_to_the_best_return_says_why_once_and_shows_no_warning(shell, kind, said):
    ended = shell.run("train", f"{FAULTS}:{kind}", "--steps", 8000, PYTHONWARNINGS="default")
    assert ended.err.count(said) == 1
    assert "Warning" not in ended.err
    assert shell.run("eval", "--json").json["mean"] == 10
    assert (shell.status()["steps"]["quarantined"] > 0) == (kind == "OneNan")
    assert "Probed" not in shell.run("init", f"{FAULTS}:{kind}", "--run", shell.open()[0].run).err


def test_resuming_from_a_file_keeps_the_probes_choice_and_the_files_number_of_copies(shell):
    (shell.folder / "run.toml").write_text(
        f'env.target = "{FAULTS}:SharedWorld"\ncollector.envs = 4\nalgo.name = "a3c"'
    )
    shell.run("init", "run.toml", "--run", "r")
    again = shell.run("init", "run.toml", "--run", "r")
    collector = shell.open()[1].config.collector
    assert (collector.vector, collector.envs, "Probed" in again.err) == ("process", 4, False)


@pytest.mark.slow
def test_a_copy_that_is_filmed_gets_a_process_of_its_own_too(shell):
    shell.run("train", f"{FAULTS}:NeverAgain", "--steps", 4000)
    result = shell.run("eval", "--video", "first.gif", "--json").json
    assert (result["mean"], result["video"]["frames"]) == (10, 10)


@pytest.mark.slow
def test_a_file_that_parses_arguments_as_it_is_imported_and_as_it_is_called_trains(shell):
    shutil.copy(FAULTS, shell.folder)
    (shell.folder / "script.py").write_text(
        "import argparse\nfrom awkward_envs import Cue\n"
        "parse = argparse.ArgumentParser().parse_args\nparse()\n"
        "def make():\n    parse()\n    return Cue()\n"
    )
    shell.run("check", "script.py:make")
    shell.run("train", "script.py:make", "--steps", 4000)
    assert shell.run("eval", "--json").json["mean"] == 10


@pytest.mark.slow
@pytest.mark.parametrize(("what", "size"), [("observation", 1e4), ("observation", 1e6), ("reward", -1e9)])
def test_cartpole_is_learned_after_one_wild_value_reaches_the_learner(shell, what, size):
    given = settings(f"env.kwargs.what={what}", f"env.kwargs.size={size}")
    ended = shell.run("train", f"{FAULTS}:Glitch", "--steps", 120_000, *given)
    (line,) = [line for line in ended.err.splitlines() if "wild value" in line][:1]
    assert line.startswith("learner")
    assert f"{size:g}" in line
    assert Path(shell.folder, "glitched").exists()
    assert shell.run("eval", "--json").json["mean"] > 400


@pytest.mark.parametrize(
    ("continuous", "given", "entropy"),
    [("false", [], 0.25), ("true", [], 0.01), ("true", ["algo.entropy=0.25"], 0.25)],
)
def test_self_play_gets_a_large_entropy_bonus_only_for_choices(shell, continuous, given, entropy):
    kwargs = ("env.kwargs.kind=Units", f"env.kwargs.continuous={continuous}", "selfplay.enabled=true")
    shell.run("init", f"{awkward_multiagent_envs.__file__}:Pair", *settings(*kwargs, *given))
    config = shell.open()[1].config
    assert (config.algo.entropy.at(0), config.selfplay.champion_share) == (entropy, 0.2)
