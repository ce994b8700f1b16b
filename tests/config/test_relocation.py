import shutil

import pytest

from mqrl.fleet.revising import revise
from mqrl.run.configure import load_config
from mqrl.run.record import Record, read_record, write_record
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from tests.support.rig import _cartpole


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "work" / "project" / "envs").mkdir(parents=True)
    for file in (folder / "sim.py", tmp_path / "shared.py"):
        file.touch()
    monkeypatch.chdir(folder.parent)
    return folder.parent


def record_in(store, target="envs/sim.py:make", **overrides):
    write_record(
        RunStore(open_store(store), "r"), Record.first(load_config(target, overrides), _cartpole()[0])
    )


def stored(store):
    return read_record(RunStore(open_store(store), "r"))


def test_a_copy_has_its_own_files_and_shares_those_outside_the_project(project, tmp_path):
    record_in("runs", **{"env.wrappers": [f"{tmp_path}/shared.py:Wrap"]})
    copy = shutil.copytree(project, tmp_path / "some" / "where" / "else")
    config = stored(copy / "runs").config
    assert config.env.target == f"{copy}/envs/sim.py:make"
    assert config.env.wrappers[0].name == f"{tmp_path}/shared.py:Wrap"
    assert config.import_dirs == [str(copy)]
    assert stored("runs").config.env.target == f"{project}/envs/sim.py:make"


def test_a_copy_finds_a_module_in_its_own_folder(project, tmp_path):
    record_in("runs", "envs.sim:make")
    copy = shutil.copytree(project, tmp_path / "copy")
    assert stored(copy / "runs").config.import_dirs == [str(copy)]


def test_a_store_that_moves_alone_keeps_the_projects_files(project, tmp_path):
    record_in("runs")
    shutil.move("runs", tmp_path / "archive")
    assert stored(tmp_path / "archive").config == load_config("envs/sim.py:make", {})


def test_a_copy_whose_runs_are_a_link_to_another_disk_has_its_own_files(project, tmp_path):
    (tmp_path / "disk").mkdir()
    (project / "runs").symlink_to(tmp_path / "disk")
    record_in("runs")
    copy = shutil.copytree(project, tmp_path / "copy", symlinks=True)
    assert stored(copy / "runs").config.env.target == f"{copy}/envs/sim.py:make"


def test_with_the_store_elsewhere_the_current_folder_counts_only_once_the_project_is_gone(
    project, tmp_path, monkeypatch
):
    record_in(tmp_path / "store")
    monkeypatch.chdir(copy := shutil.copytree(project, tmp_path / "copy"))
    assert stored(tmp_path / "store").config.env.target == f"{project}/envs/sim.py:make"
    shutil.rmtree(project)
    assert stored(tmp_path / "store").config.env.target == f"{copy}/envs/sim.py:make"


@pytest.mark.parametrize("target", ["envs/sim.py:make", "envs.sim:make"])
def test_a_resume_that_names_the_environment_takes_the_files_where_it_is_run(
    project, tmp_path, monkeypatch, target
):
    record_in(tmp_path / "store", target)
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    assert revise(target, {}, stored(tmp_path / "store")).config == load_config(target, {})
