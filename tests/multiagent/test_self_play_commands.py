"""Self-play runs, made and used through the commands."""

import json
import os
import subprocess
from itertools import pairwise

import pytest

import mqrl
from mqrl.run.stored.champions import champions
from tests.support.shell import CHECKOUT, MQRL, Shell, balances, settings

pytestmark = pytest.mark.slow

EVERY_CANDIDATE_WINS = settings(
    "selfplay.threshold=0", "selfplay.max_games=8", "eval.every_s=0.1", "publish.keep=2"
)
SMALL = settings("algo.simulations=8", "algo.min_games=10", "collector.envs=16", "collector.count=1")


def train_until(shell, run, condition, *words):
    command = shell.start("train", *words, "--run", run)
    command.says("  network ")
    command.until(lambda: condition(shell.status(run)), "enough champions")
    shell.run("stop", "--run", run, "--yes")
    command.ends()


def has_champions(status):
    return status["league"] and status["league"]["champions"] >= 4


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("selfplay")) as shell:
        words = ["OpenSpiel/tic_tac_toe", "--algo", "alphazero", *SMALL, *EVERY_CANDIDATE_WINS]
        words += settings("archive.enabled=true", "algo.earlier_games=drop")
        train_until(
            shell, "zero", lambda status: has_champions(status) and status["steps"]["dropped"], *words
        )
        yield shell


def play(shell, typed, *words):
    done = subprocess.run(
        [MQRL, "play", *words], input=typed, capture_output=True, cwd=shell.folder, env=os.environ | shell.env
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(), done.stderr.decode()


def test_status_and_the_plot_give_the_ratings_and_dropped_games_are_in_the_ledger(shell):
    status = shell.run("status", "--run", "zero", "--json").json
    pool = status["league"]["pool"]
    assert balances(status)
    assert status["steps"]["dropped"] > 0 < status["league"]["forgotten_steps"]
    assert status["league"]["champion"] == pool[-1]["version"]
    assert all(a["version"] < b["version"] for a, b in pairwise(pool))
    assert f"{pool[-1]['version']}: {pool[-1]['rating']:.0f}" in shell.run("status", "--run", "zero").out

    [curve] = shell.run("plot", "elo.png", "--run", "zero", "--json").json["curves"]
    assert curve["y"][-1] == pytest.approx(pool[-1]["rating"], abs=0.01)


def test_two_named_versions_can_be_matched_long_after_retention_has_passed_them(shell):
    first = champions(shell.open("zero")[0])[0].number
    words = ["--version", "champion", "--against", first, "--episodes", 30, "--simulations", 4]
    result = shell.run("eval", "--run", "zero", *map(str, words), "--json").json
    match = result["match"]
    assert match["against"] == first
    assert match["wins"] + match["draws"] + match["losses"] == 30
    assert match["score"] == pytest.approx((result["mean"] + 1) / 2)
    assert len(result["lengths"]) == 30


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["eval", "--against", "rollouts:lots"], "Write rollouts:N"),
        (["eval", "--against", "perfekt"], "random, perfect or rollouts:N"),
        (["play", "--seat", "3"], "--seat is 1 to 2"),
        (["play", "--simulations", "0"], "--simulations = 0"),
    ],
)
def test_a_wrong_option_is_named(shell, words, complaint):
    assert complaint in shell.run(*words, "--run", "zero", status=2).err


def test_a_person_plays_the_champion_and_an_illegal_move_asks_again(shell):
    typed = b"banana\n9\n\xff\x1b[2J\n X(1,1) \r\n4\n" + b"".join(b"%d\n" % n for n in range(9))
    out, _ = play(shell, typed, "--run", "zero", "--simulations", "300")
    assert "'banana' is not a legal move.\nYour move: 0 (x(0,0))" in out
    assert "'9' is not" in out
    assert "'4' is not" in out  # taken by then
    assert "\x1b" not in out
    assert out.splitlines()[-1].startswith(("You lose", "It is a draw"))

    out, err = play(shell, b"", "--run", "zero", "--seat", "2", "--json")
    assert "player_0 plays" in err
    assert json.loads(out)["outcome"] == "quit"


def test_a_person_can_crown_an_earlier_version(shell):
    first = champions(shell.open("zero")[0])[0].number
    shell.run("versions", "promote", str(first), "--run", "zero", "--yes")
    assert mqrl.load("zero", shell.folder / "runs", "champion").version == first


def test_alphazero_trains_from_an_archive_alone(shell):
    offline = settings("start.archive=zero", "algo.offline=true", "eval.enabled=false")
    words = ["OpenSpiel/tic_tac_toe", "--algo", "alphazero", *SMALL, *offline]
    result = shell.run("train", *words, "--run", "offline", "--steps", "2560", "--json").json
    assert result["replay"]["replay_steps"] == shell.status("zero")["steps"]["consumed"]
    assert (result["replay"]["gradient_steps"], result["steps"]["produced"]) == (80, 0)

    other = ["OpenSpiel/tic_tac_toe", "--algo", "dqn", *offline, "--run", "other"]
    assert "those of alphazero -> trajectories" in shell.run("train", *other, status=2).err


def test_the_guides_example_names_a_champion_beats_random_play_and_can_be_played(shell):
    example = CHECKOUT / "examples" / "sticks.toml"
    trained = shell.run("train", str(example), "--run", "sticks", "--minutes", "1.5", "--json").json
    assert trained["reached"]
    assert trained["league"]["champion"] is not None  # the very first may already be good enough
    assert shell.run("eval", "--run", "sticks", "--version", "best", "--json").json["match"]["score"] > 0.9

    out, _ = play(shell, b"0\n" + b"1\n" * 20, "--run", "sticks", "--version", "best")
    assert "'0' is not a legal move" in out
    assert out.splitlines()[-1].startswith(("You lose", "You win"))
