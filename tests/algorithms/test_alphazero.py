import numpy as np
import pyspiel
import pytest

from mqrl.api.policy import Policy
from mqrl.errors import BadInput, Corrupt
from mqrl.evaluator.scoring import Scorer
from mqrl.training.replay.window import Window
from tests.support.games import ALPHAZERO, TIC_TAC_TOE, game_record, game_run, make_champion, watch_games
from tests.support.small_runs import assert_same_tensors

pytestmark = pytest.mark.usefixtures("champions_seen_at_once")

CORNER_FIRST = [*(-100 * np.arange(9)), 0]  # and a value
NO_NOISE = {"algo.noise_share": 0, "algo.simulations": 1}


def test_a_segment_holds_whole_games_with_the_result_as_each_mover_saw_it():
    run = game_run(ALPHAZERO)
    segment = run.collect()
    results, lengths = segment["episodes"].T

    movers = np.concatenate([np.arange(length) % 2 for length in lengths])
    np.testing.assert_array_equal(segment["obs.0"][:, -1, 0, 0], movers)
    np.testing.assert_array_equal(
        segment["outcome"], np.repeat(results, lengths.astype(int)) * (1 - 2 * movers)
    )
    np.testing.assert_allclose(segment["visits"].sum(axis=1), 1, atol=1e-6)
    assert not segment["visits"][~segment["mask"]].any()
    assert results.any()


@pytest.mark.parametrize(("played_by", "champion"), [("champion", 3), ("latest", -1)])
def test_by_default_only_the_champion_generates_games(played_by, champion):
    run = game_run(ALPHAZERO | NO_NOISE | {"algo.played_by": played_by, "algo.earlier_games": "drop"})
    make_champion(run, 3, CORNER_FIRST)
    run.update(run.collect())
    games = watch_games(run)

    assert run.collect()["champion"] == champion
    assert ({tuple(moves) for _, moves in games} == {tuple(range(7))}) == (played_by == "champion")


def test_the_learner_waits_for_enough_games_of_a_new_champion_and_then_makes_up_its_samples():
    run = game_run(ALPHAZERO | {"algo.min_games": 12})
    early = run.collect()
    while not run.update(run.collect())["gradient_steps"]:
        assert run.trainer.status_fields()["league"]["champion_games"] < 12
    make_champion(run, 3)
    trained, games = run.update(run.collect())["gradient_steps"], 0

    assert run.trainer.accepts_segment(early)
    assert run.update(early)["gradient_steps"] == trained
    while games < 12:
        games += len((segment := run.collect())["episodes"])
        assert (run.update(segment)["gradient_steps"] > trained) == (games >= 12)
    assert run.trainer.status_fields()["replay"]["gradient_steps"] == 2 * run.steps // 16
    assert run.trainer.replay.steps == run.steps


def test_told_to_drop_earlier_games_it_wants_none_and_counts_those_it_had_also_after_a_restart():
    run = game_run(ALPHAZERO | {"algo.earlier_games": "drop"})
    early = run.collect()
    run.update(early)
    run.restart()
    make_champion(run, 3)
    run.update(early)
    forgotten, late = run.steps, run.collect()
    run.update(late)
    run.restart()

    assert [run.trainer.accepts_segment(segment) for segment in (early, late)] == [False, True]
    assert run.trainer.status_fields()["league"]["forgotten_steps"] == forgotten
    assert run.trainer.replay.steps == len(late["outcome"])


@pytest.mark.parametrize("restarts", [True, False])
def test_it_takes_a_new_champions_weights_only_if_told_to(restarts):
    run = game_run(ALPHAZERO | {"algo.restart_from_champion": restarts})
    make_champion(run, 3, CORNER_FIRST)
    run.update(run.collect())
    assert (run.trainer.weights()["acting"]["policy.bias"].tolist() == CORNER_FIRST) == restarts


def test_a_restart_changes_nothing_also_once_the_replay_has_wrapped():
    settings = ALPHAZERO | {"algo.replay_steps": 100, "network.encoder": "auto", "network.filters": 4}
    steady, broken = game_run(settings), game_run(settings)
    for n in range(8):
        segment = steady.collect()
        steady.update(segment)
        broken.update(segment)
        if n % 3 == 1:
            broken.restart()
    assert steady.steps > 200
    assert_same_tensors(broken.trainer.save(), steady.trainer.save())


def test_the_rows_of_a_damaged_increment_are_never_sampled():
    def window():
        return Window({"n": ((), np.dtype(np.int64))}, 10)

    first, increments = window(), []
    for start in (1, 4, 7):
        first.add({"n": np.arange(start, start + 3)})
        increments.append(first.take_increment())
    second = window()
    second.restore(first.save())
    for increment in increments[1:]:
        second.apply_increment(increment)
    assert set(second.sample(200, np.random.default_rng(0))["n"]) == set(range(4, 10))


@pytest.mark.parametrize(("mirror", "expected"), [(True, 6), (False, 0)])
def test_it_learns_the_visits_and_the_value_and_with_mirror_their_reflection(mirror, expected):
    settings = {
        "algo.mirror": mirror,
        "algo.samples_per_step": 1600,
        "algo.lr": 0.01,
        "algo.searched_share": 0.25,
    }
    run = game_run(ALPHAZERO | settings, "OpenSpiel/connect_four")
    left, right = (run.envs().copies[0].game.new_initial_state().child(move) for move in (0, 6))
    row = {name: array[:1].copy() for name, array in run.collect().items() if array.ndim}
    row["obs.0"][0, :3], row["obs.0"][0, 3] = np.reshape(left.observation_tensor(), (3, 6, 7)), 1
    row["visits"][0], row["outcome"][0], row["searched"][0] = np.eye(7)[0], -1, 1
    run.update(row | {"champion": np.array(-1)})

    parts = run.trainer.weights()
    policy = Policy(run.record, 0, parts["acting"] | parts["rest"])
    assert [policy.act(state)[0] for state in (left, right)] == [0, expected]
    assert policy.value(left) == pytest.approx(-0.5, abs=0.05)


@pytest.mark.parametrize(("name", "value"), [("visits", 2), ("outcome", np.nan), ("searched", -3)])
def test_a_segment_with_an_impossible_target_is_refused_by_field(name, value):
    run = game_run(ALPHAZERO)
    segment = run.collect()
    with pytest.raises(Corrupt, match=name):
        run.record.schema.check(segment | {name: np.full_like(segment[name], value)}, len(segment[name]))


def test_the_perfect_player_never_loses_varies_its_games_and_beats_an_untrained_search():
    run = game_run(ALPHAZERO | {"algo.simulations": 25, "collector.envs": 20})
    scorer = Scorer(run.record, run.envs(), lambda: None)
    perfect, games = scorer.baseline("perfect"), watch_games(run)

    def points(player):
        return {result.points for own in scorer.rounds(player, perfect, 40) for result in own}

    assert points(perfect) == {0.5}
    assert len({tuple(moves) for _, moves in games}) > 30
    assert points(scorer.version(run.trainer.weights()["acting"])) == {0, 0.5}
    assert points(scorer.baseline("rollouts:2000")) == {0.5}


def tiny_nim():
    return pyspiel.load_game("nim", {"pile_sizes": "1;2"})


def test_a_factory_may_return_a_game():
    run = game_run(ALPHAZERO | {"algo.simulations": 50}, "tests.algorithms.test_alphazero:tiny_nim")
    assert set(run.collect()["episodes"][:, 0]) == {1}  # the first player wins, and the search sees it


@pytest.mark.parametrize(
    ("target", "settings", "complaint"),
    [
        ("OpenSpiel/kuhn_poker", {}, "kuhn_poker has hidden information"),
        ("OpenSpiel/backgammon", {}, "backgammon has chance"),
        ("OpenSpiel/goofspiel", {}, "goofspiel has simultaneous moves"),
        ("OpenSpiel/catch", {}, "catch has one player"),
        ("OpenSpiel/chinese_checkers", {"env.kwargs.players": 3}, "chinese_checkers has 3 players"),
        ("pettingzoo.classic.connect_four_v3:env", {}, "such as OpenSpiel/connect_four, and pettingzoo"),
        ("CartPole-v1", {}, "CartPole-v1 is none"),
        (TIC_TAC_TOE, {"algo.mirror": True}, "algo.mirror needs a board whose columns are the moves"),
        (TIC_TAC_TOE, {"selfplay.enabled": False}, "one policy plays itself"),
        (TIC_TAC_TOE, {"algo.gamma": 0.9}, "do not apply to alphazero"),
        (TIC_TAC_TOE, {"network.memory": "gru"}, "cannot train network.memory"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(target, settings, complaint):
    with pytest.raises(BadInput, match=complaint):
        game_record(target, ALPHAZERO | settings)
