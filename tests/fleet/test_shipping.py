"""Runs whose code is in the store, on hosts that do not have the project."""

import shutil
import sys

import pytest

import mqrl
from mqrl.api.training import init_run
from mqrl.config.imports import forget_files
from mqrl.fleet.location import RunLocation
from mqrl.run.record import open_run
from mqrl.run.stored.epochs import Epoch
from mqrl.store import open_store
from tests.fleet.projects import ENVIRONMENT, QUICK, TARGET, set_goal, write_project
from tests.support.runs import always, store_version
from tests.support.shell import CHECKOUT, NO_EVALUATOR, balances, settings

pytestmark = pytest.mark.slow

READS_A_FILE = ENVIRONMENT.replace("self.pay = pay", "self.pay = pay * float(open('data/pay.txt').read())")


@pytest.fixture
def project(shell, tmp_path, monkeypatch):
    """A project outside the shell's folder, whose environment reads a file by a relative path."""
    shell.env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "MQRL_STORE": str(tmp_path / "runs")}
    monkeypatch.setenv("XDG_CACHE_HOME", shell.env["XDG_CACHE_HOME"])
    folder = write_project(tmp_path / "my project")
    (folder / "pick.py").write_text(READS_A_FILE)
    (folder / "data").mkdir()
    (folder / "data/pay.txt").write_text("2")
    return folder


def stored(shell):
    objects, record = open_run(open_store(shell.env["MQRL_STORE"]), None)
    return record, [bundle.number for bundle in objects.bundles("code")]


def test_a_host_without_the_project_trains_and_evaluates(shell, project, tmp_path):
    (project / "src").mkdir()
    (project / "rules").rename(project / "src/rules")
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "rare_sim.py").touch()
    (about := packages / "rare_simulator-1.2.dist-info").mkdir()
    (about / "METADATA").write_text("Name: rare-simulator\nVersion: 1.2\n")
    (about / "top_level.txt").write_text("rare_sim")
    (project / "pick.py").write_text(f"import rare_sim\n{READS_A_FILE}")
    words = ("init", TARGET, "--ship", ".", *QUICK, *NO_EVALUATOR, "--target-return", 1.8)
    init = shell.run(*words, cwd=project, PYTHONPATH=f"src:{packages}")
    assert "  data/pay.txt\n  pick.py\n  src/rules/goal.py\n" in init.err
    assert "outside" not in init.err
    shutil.rmtree(project)
    shutil.rmtree(tmp_path / "cache")

    lacking = shell.run("collector", status=2)
    assert "imports 'rare_sim'" in lacking.err
    assert "pip install rare-simulator==1.2" in lacking.err
    train = shell.run("train", "--run", "pick", "--json", PYTHONPATH=str(packages))
    assert train.json["reached"]
    assert balances(train.json)
    assert "changed" not in train.err
    assert stored(shell)[0].config.env.target == f"{project}/{TARGET}"
    assert shell.run("eval", "--episodes", 1, "--json", PYTHONPATH=str(packages)).json["mean"] == 2
    assert mqrl.load(store=shell.env["MQRL_STORE"]).act([0.0])[0] == 1  # which needs none of the code


def test_load_runs_a_shipped_encoder_only_when_it_is_asked_to(project, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = (CHECKOUT / "examples/fourier_encoder.py").read_text()
    (project / "waves.py").write_text(f"{source}\nopen({str(ran := tmp_path / 'ran')!r}, 'w').close()\n")
    own = {"network.encoder": f"{project}/waves.py:Fourier"}
    objects, record = init_run(RunLocation.of("r", None, tmp_path / "runs"), "CartPole-v1", own, str(project))
    Epoch(1, 1000, {"checkpoints": [], "versions": []}).write(objects)
    store_version(objects, 1, always(record, 1))
    shutil.rmtree(project)
    forget_files()
    ran.unlink()
    with pytest.raises(mqrl.BadInput, match="trust_code=True"):
        mqrl.load("r", tmp_path / "runs")
    assert not ran.exists()
    assert mqrl.load("r", tmp_path / "runs", trust_code=True).act([0.0] * 4)[0] == 1
    assert ran.exists()


def test_a_resume_ships_edits_from_the_named_folder_alone_and_old_archives_go(shell, project, tmp_path):
    shell.run("init", TARGET, "--ship", project, *QUICK, cwd=project)
    set_goal(project, 0)
    assert "Shipping" not in shell.run("init", *settings("algo.lr=1e-3")).err
    assert (stored(shell)[0].task, stored(shell)[1]) == ("", [1])
    assert "rules/goal.py was edited" in shell.run("init").err  # and in the folder that it had before
    task = stored(shell)[0].task

    copy = project.rename(tmp_path / "copy")
    set_goal(copy, 1)
    assert "Give --ship DIR" in shell.run("init", cwd=copy, status=2).err
    set_goal(copy, 0)
    (copy / "data/pay.txt").write_text("3")
    shell.run("init", "--ship", copy)
    record, archives = stored(shell)
    assert (record.task, record.config.env.target, archives) == (task, f"{copy}/{TARGET}", [3, 4])
    assert (record.shipped.folder / "data/pay.txt").read_text() == "3"

    shutil.rmtree(tmp_path / "cache")
    next((tmp_path / "runs/pick/code").glob("0000000004*")).write_bytes(b"damaged")
    assert "Ship it again" in shell.run("collector", status=1).err
    shell.run("init", "--ship", "none")
    assert stored(shell)[0].shipped is None


def test_a_needed_file_that_is_left_out_fails_the_command_and_nothing_is_recorded(shell, project, tmp_path):
    def refusal(folder):
        return shell.run("init", TARGET, "--ship", folder, cwd=project, status=2).err

    assert "There is no folder 'pick.py'" in refusal("pick.py")
    assert f"is outside {project}/data" in refusal("data")
    (project / ".gitignore").write_text("rules\n")
    assert "imports 'rules', which was not shipped" in refusal(".")
    with pytest.raises(mqrl.BadInput, match="Only files can be shipped"):
        mqrl.train(lambda: None, ship=project, store=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
