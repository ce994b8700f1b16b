"""Stores this release's runs and messages, which every later release must open.

    python -m tests.release.make_runs [--replace | --add] [--large]

Beside each run goes RUN.json: what this release made of it. project.zip has the files that the runs import.
"""

import argparse
import contextlib
import getpass
import json
import os
import platform
import re
import shutil
import socket
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import numpy as np

from mqrl import load
from mqrl.run.catalog import run_names
from mqrl.run.record import open_run
from mqrl.run.stored.events import write_hyperparameters
from mqrl.store import open_store
from mqrl.store.layout import sha256
from tests.release import recipes
from tests.release.commands import mqrl
from tests.release.messages import store_messages
from tests.release.networks import describe_networks
from tests.release.stored_runs import HOME, STORED, answers, archive_digest, as_stored
from tests.release.tracked import dump_mlflow
from tests.support.shell import CHECKOUT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replace", action="store_true", help="only for a version that is not yet released")
    parser.add_argument("--add", action="store_true", help="on a release's own code: the runs that it lacks")
    parser.add_argument("--large", action="store_true", help=f"also {', '.join(recipes.LARGE)}")
    asked = parser.parse_args()
    release = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
    if (folder := STORED / release).exists() and not (asked.replace or asked.add):
        sys.exit(
            f"{folder} exists, and a release's runs never change. Raise the version in pyproject.toml, "
            f"or if {release} has not been released yet, add --replace."
        )
    runs = [run for run in recipes.RUNS if asked.large or run not in recipes.LARGE]
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch).resolve()
        (store := home / "runs").mkdir()
        os.environ["XDG_CACHE_HOME"] = str(home / "cache")
        recipes.write_project(project := home / "project")
        _pack(project, store / "project.zip")
        with contextlib.chdir(project):
            _make(home, [run for run in runs if not (asked.add and (folder / run).exists())], asked.add)
        for lock in store.glob("*/*.lock"):
            lock.unlink()
        _refuse_traces_of_this_machine(store)
        if asked.replace:
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(store, folder, dirs_exist_ok=True)


def _make(home, runs, only_runs):
    store, facts = home / "runs", {}
    for run in runs:
        recipes.train(home, run)
        with contextlib.chdir(home):  # where the shipped run finds no file of the same name
            facts[run] = _describe(store, run)
    if "tracked" in runs:
        facts["tracked"]["mlflow"] = dump_mlflow(Path("mlflow.db").resolve())
    if not only_runs:
        facts["sweep"] = {
            "outcome": recipes.sweep(home),
            "runs": mqrl("runs", "--run", "sweep", "--store", store),
        }
        facts |= {"sent": store_messages(store / "sent"), "networks": describe_networks()}
    for name, own in facts.items():
        (store / f"{name}.json").write_text(_readable(as_stored(own, home)))
    for run in run_names(open_store(store)):
        _move_home(open_run(open_store(store), run)[0], home)


def _pack(project, file):
    with zipfile.ZipFile(file, "w") as archive:
        for path in sorted(project.iterdir()):
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes())


def _move_home(objects, home):
    """Rewrites a run as it would be, had it been trained in `HOME` on a host named example."""
    for file in list((home / "runs" / objects.run).glob("*/*.json")):
        fields = json.loads(data := file.read_bytes())
        moved = as_stored(fields, home) | ({"host": "example"} if fields.get("host") else {})
        if moved != fields:
            file.unlink()
            rewritten = json.dumps(moved).encode()
            file.with_name(file.name.replace(sha256(data), sha256(rewritten))).write_bytes(rewritten)
    config = objects.read_json(objects.bundles("config")[-1], "record")["config"]
    if HOME in json.dumps(config):
        write_hyperparameters(objects, config)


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
        "python": platform.python_version_tuple()[:2],
        "status": status,
        "versions": versions,
        "config": config,
        "questions": questions,
        "policies": policies,
        "archive": archive_digest(store, run) if config["archive"]["enabled"] else None,
    }


def _questions(spec):
    rng, leaves = np.random.default_rng(0), spec.observation.leaves

    def values(leaf):
        bounds = (0, 2) if leaf.kind == "multi_binary" else (0, 256) if leaf.dtype == np.uint8 else (-2, 3)
        return rng.integers(*bounds, leaf.shape).tolist()

    return [
        {
            "obs": spec.observation.join([values(leaf) for leaf in leaves]),
            "mask": spec.mask_in and (rng.permutation(spec.logits) < 5).tolist(),
        }
        for _ in range(6)
    ]


def _readable(facts):
    """A line for each kind of fact."""
    return "{\n" + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in facts.items()) + "\n}\n"


def _refuse_traces_of_this_machine(store):
    paths = [f"{path}/" for path in (tempfile.gettempdir(), CHECKOUT, Path.home(), sys.prefix)]
    # A short name would turn up in weights by chance, so it counts only as a whole value of JSON's.
    names = map(re.escape, (socket.gethostname(), getpass.getuser()))
    patterns = [name if len(name) > 7 else f'"{name}"(?!:)' for name in names]
    trace = re.compile("|".join([*(re.escape(path) for path in paths if len(path) > 2), *patterns]).encode())
    for file in (file for file in store.rglob("*") if file.is_file()):
        if found := trace.search(file.read_bytes()):
            sys.exit(f"{file.relative_to(store)} holds {found[0].decode()}, so nothing was stored.")


if __name__ == "__main__":
    main()
