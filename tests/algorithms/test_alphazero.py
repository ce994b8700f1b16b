import numpy as np
import pyspiel
import pytest

from mqrl.api.policy import Policy
from mqrl.errors import BadInput, Corrupt
from mqrl.evaluator.scoring import Scorer
from mqrl.training.replay.buffer import Window
from tests.support.pipeline import assert_same_tensors
from tests.support.selfplay_arena import ALPHAZERO, TIC_TAC_TOE, Arena, record_of

pytestmark = pytest.mark.usefixtures("champions_seen_at_once")

CORNER_FIRST = [*(-100 * np.arange(9)), 0]  # and a value
NO_NOISE = {"algo.noise_share": 0, "algo.simulations": 1}


def test_a_segment_holds_whole_games_with_the_result_as_each_mover_saw_it(tmp_path):
    arena = Arena(tmp_path, ALPHAZERO)
    segment = arena.collect()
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
def test_by_default_only_the_champion_generates_games(tmp_path, played_by, champion):
    arena = Arena(
        tmp_path, ALPHAZERO | NO_NOISE | {"algo.played_by": played_by, "algo.earlier_games": "drop"}
    )
    arena.crown(3, CORNER_FIRST)
    arena.update(arena.collect())
    games = arena.watch_games()

    assert arena.collect()["champion"] == champion
    assert ({tuple(moves) for _, moves in games} == {tuple(range(7))}) == (played_by == "champion")


def test_the_learner_waits_for_enough_games_of_a_new_champion_and_then_makes_up_its_samples(tmp_path):
    arena = Arena(tmp_path, ALPHAZERO | {"algo.min_games": 12})
    early = arena.collect()
    while not arena.update(arena.collect())["gradient_steps"]:
        assert arena.coach.status_fields()["league"]["champion_games"] < 12
    arena.crown(3)
    trained, games = arena.update(arena.collect())["gradient_steps"], 0

    assert arena.coach.accepts_segment(early)
    assert arena.update(early)["gradient_steps"] == trained
    while games < 12:
        games += len((segment := arena.collect())["episodes"])
        assert (arena.update(segment)["gradient_steps"] > trained) == (games >= 12)
    assert arena.coach.status_fields()["replay"]["gradient_steps"] == 2 * arena.steps // 16
    assert arena.coach.replay.steps == arena.steps


def test_told_to_drop_earlier_games_it_wants_none_and_counts_those_it_had_also_after_a_restart(tmp_path):
    arena = Arena(tmp_path, ALPHAZERO | {"algo.earlier_games": "drop"})
    early = arena.collect()
    arena.update(early)
    arena.restart()
    arena.crown(3)
    arena.update(early)
    forgotten, late = arena.steps, arena.collect()
    arena.update(late)
    arena.restart()

    assert [arena.coach.accepts_segment(segment) for segment in (early, late)] == [False, True]
    assert arena.coach.status_fields()["league"]["forgotten_steps"] == forgotten
    assert arena.coach.replay.steps == len(late["outcome"])


@pytest.mark.parametrize("restarts", [True, False])
def test_it_takes_a_new_champions_weights_only_if_told_to(tmp_path, restarts):
    arena = Arena(tmp_path, ALPHAZERO | {"algo.restart_from_champion": restarts})
    arena.crown(3, CORNER_FIRST)
    arena.update(arena.collect())
    assert (arena.coach.weights()["acting"]["policy.bias"].tolist() == CORNER_FIRST) == restarts


def test_a_restart_changes_nothing_also_once_the_replay_has_wrapped(tmp_path):
    settings = ALPHAZERO | {"algo.replay_steps": 100, "network.encoder": "auto", "network.filters": 4}
    steady, broken = Arena(tmp_path / "a", settings), Arena(tmp_path / "b", settings)
    for n in range(8):
        segment = steady.collect()
        steady.update(segment)
        broken.update(segment)
        if n % 3 == 1:
            broken.restart()
    assert steady.steps > 200
    assert_same_tensors(broken.coach.save(), steady.coach.save())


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
def test_it_learns_the_visits_and_the_value_and_with_mirror_their_reflection(tmp_path, mirror, expected):
    settings = {
        "algo.mirror": mirror,
        "algo.samples_per_step": 1600,
        "algo.lr": 0.01,
        "algo.searched_share": 0.25,
    }
    arena = Arena(tmp_path, ALPHAZERO | settings, "OpenSpiel/connect_four")
    left, right = (arena.envs.copies[0].game.new_initial_state().child(move) for move in (0, 6))
    row = {name: array[:1].copy() for name, array in arena.collect().items() if array.ndim}
    row["obs.0"][0, :3], row["obs.0"][0, 3] = np.reshape(left.observation_tensor(), (3, 6, 7)), 1
    row["visits"][0], row["outcome"][0], row["searched"][0] = np.eye(7)[0], -1, 1
    arena.update(row | {"champion": np.array(-1)})

    parts = arena.coach.weights()
    policy = Policy(arena.record, 0, parts["acting"] | parts["rest"])
    assert [policy.act(state)[0] for state in (left, right)] == [0, expected]
    assert policy.value(left) == pytest.approx(-0.5, abs=0.05)


@pytest.mark.parametrize(("name", "value"), [("visits", 2), ("outcome", np.nan), ("searched", -3)])
def test_a_segment_with_an_impossible_target_is_refused_by_field(tmp_path, name, value):
    arena = Arena(tmp_path, ALPHAZERO)
    segment = arena.collect()
    with pytest.raises(Corrupt, match=name):
        arena.record.schema.check(segment | {name: np.full_like(segment[name], value)}, len(segment[name]))


def test_the_perfect_player_never_loses_varies_its_games_and_beats_an_untrained_search(tmp_path):
    arena = Arena(tmp_path, ALPHAZERO | {"algo.simulations": 25, "collector.envs": 20})
    scorer = Scorer(arena.record, arena.envs, lambda: None)
    perfect, games = scorer.baseline("perfect"), arena.watch_games()

    def points(player):
        return {result.points for own in scorer.rounds(player, perfect, 40) for result in own}

    assert points(perfect) == {0.5}
    assert len({tuple(moves) for _, moves in games}) > 30
    assert points(scorer.version(arena.coach.weights()["acting"])) == {0, 0.5}
    assert points(scorer.baseline("rollouts:2000")) == {0.5}


def tiny_nim():
    return pyspiel.load_game("nim", {"pile_sizes": "1;2"})


def test_a_factory_may_return_a_game(tmp_path):
    arena = Arena(tmp_path, ALPHAZERO | {"algo.simulations": 50}, "tests.algorithms.test_alphazero:tiny_nim")
    assert set(arena.collect()["episodes"][:, 0]) == {1}  # the first player wins, and the search sees it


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
        record_of(target, ALPHAZERO | settings)
