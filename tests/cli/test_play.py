import io
import json

import pyspiel
import pytest

from mqrl.cli.play import MAX_LINE, _Game, play
from mqrl.envs.openspiel import OpenSpielEnv
from mqrl.multiagent.episode import MultiAgentEpisode
from mqrl.run.record import write_record
from mqrl.run.stored.epochs import Epoch
from tests.support.games import PPO, game_run
from tests.support.runs import store_version


def type_in(monkeypatch, typed):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))


@pytest.mark.parametrize(
    ("typed", "played"),
    [("bxc3", "bxc3"), ("Bxc3", "Bxc3"), ("BXC3\nKF1", "Kf1"), ("z" * MAX_LINE + "Kf1\nbxc3", "bxc3")],
    ids=["pawn", "bishop", "either", "long"],
)
def test_the_move_that_is_played_is_the_one_that_was_typed(monkeypatch, typed, played):
    env = OpenSpielEnv(pyspiel.load_game("chess"))
    env.reset()
    env.state = env.game.new_initial_state("4k3/8/8/8/8/2n5/1P1B4/4K3 w - - 0 1")
    episode = MultiAgentEpisode(env, env._next_turn())
    (you,) = episode.to_move
    type_in(monkeypatch, typed)
    move = _Game(episode, you, print)._ask(episode.agents[you].obs)
    assert env.state.action_to_string(you, move) == played


def test_with_no_champion_a_person_plays_the_latest_version(monkeypatch, capsys):
    run = game_run(PPO)
    write_record(run.objects, run.record)
    Epoch(1, 1000, {"checkpoints": [], "versions": []}).write(run.objects)
    store_version(run.objects, 5, run.trainer.weights()["acting"])
    type_in(monkeypatch, "quit\n")
    play(run=run.objects.run, store=run.folder, as_json=True)
    assert json.loads(capsys.readouterr().out)["version"] == 5
