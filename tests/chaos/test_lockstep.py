import json
from itertools import groupby

import pytest

from mqrl.run.stored.versions import load_version
from mqrl.store import open_store
from mqrl.store.layout import RunStore
from tests.chaos.hosts import Host, assignments

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

STEPS = 7000  # about 58 updates
KILL_AT = [3, 19, 20, 41]
SETTINGS = {
    "staleness.lockstep": "true",
    "collector.envs": 4,
    "collector.segment_steps": 16,
    "algo.minibatches": 2,
    "learner.device": "cpu",
    "eval.enabled": "false",
    # Only the byte budget brings checkpoints, so they fall about a dozen updates apart on any machine.
    "checkpoint.every_s": 3600,
    "queue.max_mb": 0.12,
}


def train(folder, seed, **env):
    """The bytes of each tensor of the last version, and the first and last update of each learner."""
    (diary := folder / "diary").touch()
    arguments = ["train", "CartPole-v1", "--algo", "tests.chaos.trainers:DyingPpo", "--collectors", "2"]
    arguments += ["--seed", str(seed), "--steps", str(STEPS), "--run", "r", "--json"]
    host = Host(
        "train", [*arguments, *assignments(SETTINGS)], folder, {"DIARY": str(diary), "KILL_AT": "", **env}
    )
    host.complete(timeout_s=400)

    status = json.loads(host.output.read_text())
    assert (status["state"], status["steps"]["lost"]) == ("finished", 0)
    notes = [line.split() for line in diary.read_text().splitlines()]
    lives = [[int(update) for _, update in life] for _, life in groupby(notes, lambda note: note[0])]
    _, tensors = load_version(RunStore(open_store(folder / "runs"), "r"), "latest")
    return {name: array.tobytes() for name, array in tensors.items()}, [(life[0], life[-1]) for life in lives]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    weights, lives = train(tmp_path_factory.mktemp("undisturbed"), seed=1)
    assert len(lives) == 1
    return weights


def test_a_learner_killed_again_and_again_ends_with_the_same_weights_bit_for_bit(tmp_path, undisturbed):
    weights, lives = train(tmp_path, seed=1, KILL_AT=" ".join(map(str, KILL_AT)))

    assert [last for _, last in lives[:-1]] == KILL_AT
    resumed_at = [first for first, _ in lives[1:]]
    assert resumed_at[0] == 0, "the first kill came before any checkpoint"
    assert any(0 < first <= killed - 3 for first, killed in zip(resumed_at, KILL_AT, strict=True)), lives
    assert weights == undisturbed


def test_another_seed_ends_with_other_weights(tmp_path, undisturbed):
    weights, _ = train(tmp_path, seed=2)

    assert weights.keys() == undisturbed.keys()
    assert weights != undisturbed
