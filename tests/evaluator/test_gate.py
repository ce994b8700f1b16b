from types import SimpleNamespace

import numpy as np
import pytest

from mqrl.errors import Unavailable
from mqrl.evaluator.gate import Gate
from mqrl.evaluator.scoring import Scorer
from mqrl.run.retry import Retrier
from mqrl.run.stored.champions import champions, promote
from mqrl.wire.tensors import dump_tensors
from tests.support.games import ALPHAZERO, DQN, PPO, game_run, watch_games

pytestmark = pytest.mark.usefixtures("champions_seen_at_once")

# The order in which each tries the squares. The first beats the second from either seat.
STRONG, WEAK = [4, 0, 8, 2, 6, 1, 3, 5, 7], [1, 3, 5, 7, 6, 2, 8, 0, 4]
SCORE, RATING = "league/candidate_score", "league/rating"


class Judge:
    def __init__(self, settings=PPO):
        self.run = run = game_run(settings)
        self.job = SimpleNamespace(objects=run.objects, config=run.record.config, retrier=Retrier())
        self.on_step, self.games = lambda: None, watch_games(run)
        self.scorer = Scorer(run.record, run.envs(), lambda: self.on_step())
        self.restart()

    def restart(self):
        self.gate = Gate(self.job, self.scorer)

    def parts(self, squares, value=100, **orders):
        parts = self.run.trainer.weights()
        bias = np.float32(-value * np.argsort(squares))
        head = {"policy.weight": 0 * parts["acting"]["policy.weight"], "policy.bias": bias}
        head |= {f"orders.{name}": np.array(number, np.float32) for name, number in orders.items()}
        return {"acting": dump_tensors(parts["acting"] | head), "rest": dump_tensors(parts["rest"])}

    def __call__(self, number, *words, **named):
        return self.gate.judge(number, self.parts(*words, **named))

    def line(self):
        return [bundle.number for bundle in champions(self.run.objects)]


def test_the_first_is_crowned_a_better_one_follows_after_few_games_and_a_worse_one_does_not():
    judge = Judge()
    assert judge(1, WEAK) == judge(2, WEAK) == {RATING: 0}
    assert not judge.games

    won = judge(3, STRONG)
    assert won == {SCORE: 1, RATING: pytest.approx(400 * np.log10(2 * len(judge.games) + 1), abs=0.1)}
    assert len(judge.games) < 20
    assert sum(moves[0] == STRONG[0] for _, moves in judge.games) == len(judge.games) / 2
    assert judge(4, WEAK) == {SCORE: 0, RATING: won[RATING]}
    assert judge.line() == [1, 3]


def test_an_equal_that_wins_whenever_it_moves_first_does_not_pass():
    judge = Judge()
    judge(1, range(9))
    assert judge(2, range(9), 101)[SCORE] == 0.5
    assert judge.line() == [1]


def test_a_champion_crowned_during_the_match_stays_and_its_rating_is_charted():
    judge = Judge()
    judge(1, WEAK)
    judge.on_step = lambda: 7 in judge.line() or promote(judge.run.objects, 7, judge.parts(WEAK), 12)
    assert judge(3, STRONG) == {SCORE: 1, RATING: 12}
    assert judge.line() == [1, 7]


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_promotion_counts_once_whichever_write_loses_its_answer(monkeypatch, failing):
    judge = Judge()
    judge(1, WEAK)
    put, writes = type(judge.run.objects.store).put, iter(range(100))

    def unanswered(*words):
        put(*words)
        if next(writes) == failing:
            raise Unavailable("The store does not answer.")

    monkeypatch.setattr(type(judge.run.objects.store), "put", unanswered)
    assert judge(3, STRONG)[RATING] == pytest.approx(400 * np.log10(2 * len(judge.games) + 1), abs=0.1)
    assert [bundle.number for bundle in judge.run.objects.bundles("champions")] == [1, 3]


def test_any_candidate_replaces_a_damaged_champion():
    judge = Judge()
    judge(1, STRONG)
    objects = judge.run.objects
    objects.store.put(objects.key(champions(objects)[0], "acting"), b"rot")
    judge(2, WEAK)
    assert judge.line() == [1, 2]


def test_with_dqn_exploring_less_than_the_champion_once_did_is_not_skill():
    judge = Judge(DQN | {"algo.dueling": False})
    judge(1, STRONG, epsilon=1)
    judge(2, STRONG, 101, epsilon=0)
    assert len({tuple(moves) for _, moves in judge.games}) == 1
    assert judge.line() == [1]


def test_weights_that_lost_get_no_second_chance_under_a_new_number():
    judge, unsure = Judge(), 0.1  # so that the seed decides its moves
    judge(1, STRONG)
    assert judge(2, WEAK, unsure)[SCORE] < 0.5
    first = list(judge.games)
    assert (judge(3, WEAK, unsure), judge.games) == ({RATING: 0}, first)
    judge.restart()
    judge(4, WEAK, unsure)
    assert judge.games == 2 * first
    promote(judge.run.objects, 5, judge.parts(WEAK))
    assert SCORE in judge(6, WEAK, unsure)


@pytest.mark.parametrize("settings", [PPO, ALPHAZERO], ids=["ppo", "alphazero"])
def test_rivals_play_many_different_games(settings):
    judge = Judge(settings)
    weights = judge.run.trainer.weights()["acting"]
    list(judge.scorer.rounds(*judge.scorer.match_sides(weights, weights), 30))
    assert len({tuple(moves) for _, moves in judge.games}) > 20
