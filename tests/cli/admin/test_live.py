import pytest

from tests.support.shell import NO_EVALUATOR, Shell, balances, settings

GAME = settings("algo.simulations=4", "algo.warmup_steps=100")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "actions"),
    [
        (["CartPole-v1"], "ok"),
        (["CartPole-v1", "--algo", "ars"], "skipped"),
        (["mpe2.simple_spread_v4:parallel_env"], "skipped"),
        (["OpenSpiel/tic_tac_toe", "--algo", "alphazero", *GAME], "skipped"),
    ],
    ids=["ppo", "ars", "agents", "alphazero"],
)
def test_train_is_audited_paused_rolled_back_and_stopped_from_another_terminal(
    tmp_path, mqrl, monkeypatch, words, actions
):
    def has_audited_segments():
        checks = mqrl("queue", "audit", "--actions", "--json").json["checks"]
        return checks["segments"]["checked"] and checks["actions"]["result"] == actions

    with Shell(tmp_path) as shell:
        monkeypatch.chdir(shell.folder)
        train = shell.start("train", *words, "--collectors", "1", "--json", *NO_EVALUATOR)
        shell.trains(train)
        train.until(lambda: "latest" in mqrl("versions").out, "a stored version")
        pinned = mqrl("versions", "pin", "latest", "--json").json["version"]
        train.until(has_audited_segments, "an audit")
        train.until(lambda: "episodes" in mqrl("queue", "peek").out, "a segment to peek at")
        mqrl("pause")
        train.says("paused; `mqrl resume` goes on")
        mqrl("queue", "purge", "--yes")
        published = mqrl("versions", "rollback", pinned, "--yes", "--json").json["published"]
        assert mqrl("status", "--json").json["version"] == published
        mqrl("resume")
        goal = shell.status()["updates"] + 2
        train.until(lambda: shell.status()["updates"] >= goal, "more training")
        assert mqrl("stop", "--yes", "--json").json["done"]
        result = train.ends().json
        assert (result["state"], result["steps"]["lost"], balances(result)) == ("finished", 0, True)
        shell.falls_silent()
        assert mqrl("queue", "audit", "--actions", "--json").json["ok"]
