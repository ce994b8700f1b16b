"""The runs that each release stored, under stored/RELEASE/, and how they are questioned."""

import contextlib
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

import mqrl

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(
    (folder.name for folder in STORED.glob("*/")), key=lambda name: [int(n) for n in name.split(".")]
)

RUNS = [
    (release, facts.stem)
    for release in RELEASES
    for facts in sorted((STORED / release).glob("*.json"))
    if (facts.with_suffix("") / "config").exists()
]

HOME = "/example"  # the folder in which stored runs have their project and their store


def copy_store(release, home):
    """Returns the store. Its project goes beside it, so the runs are as if they had been moved there."""
    store = Path(shutil.copytree(STORED / release, home / "runs"))
    if (project := store / "project.zip").exists():
        shutil.unpack_archive(project, home / "project")
    return store


def as_stored(document, home):
    """With `HOME` in place of the folder that the runs are in now."""
    return json.loads(json.dumps(document).replace(str(home), HOME))


def recorded(release, run):
    return json.loads((STORED / release / f"{run}.json").read_text())


def answers(policy, questions):
    """The questions are the steps of one episode, so that memory counts."""
    actions, values, state = [], [], None
    for question in questions:
        obs, mask = question["obs"], question["mask"] and np.array(question["mask"])
        obs = (
            {key: np.float32(part) for key, part in obs.items()} if isinstance(obs, dict) else np.float32(obs)
        )
        with contextlib.suppress(mqrl.BadInput):  # ars and maddpg have none
            values.append(policy.value(obs, state, mask))
        action, state = policy.act(obs, state, mask)
        actions.append(np.asarray(action).tolist())
    return {"number": policy.version, "actions": actions, "values": values}


def archive_digest(store, run):
    return [digest(segment) for segment in mqrl.read_archive(run, store)]


def digest(arrays):
    """Of their names, dtypes, shapes and bytes."""
    parts = (f"{name} {a.dtype.str} {a.shape}".encode() + a.tobytes() for name, a in sorted(arrays.items()))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
