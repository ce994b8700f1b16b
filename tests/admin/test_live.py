import pytest

from tests.fleet.commands import NO_EVALUATOR, Shell, balances


@pytest.mark.slow
def test_mqrl_train_is_audited_paused_rolled_back_and_stopped_from_another_terminal(
    tmp_path, mqrl, monkeypatch
):
    with Shell(tmp_path) as shell:
        monkeypatch.chdir(shell.folder)
        train = shell.start("train", "CartPole-v1", "--json", *NO_EVALUATOR)
        shell.trains(train)
        pinned = mqrl("versions", "pin", "latest", "--json").json["version"]
        train.until(
            lambda: mqrl("queue", "audit", "--actions", "--json").json["checks"]["actions"]["checked"],
            "an audit of actions",
        )
        mqrl("pause")
        train.says("paused; `mqrl resume` goes on")
        mqrl("queue", "purge", "--yes")
        published = mqrl("versions", "rollback", pinned, "--yes", "--json").json["published"]
        assert mqrl("status", "--json").json["version"] == published
        mqrl("resume")
        shell.trains(train)
        assert mqrl("stop", "--yes", "--json").json["done"]
        result = train.ends().json
        assert (result["state"], result["steps"]["lost"], balances(result)) == ("finished", 0, True)
        shell.falls_silent()
        assert mqrl("queue", "audit", "--actions", "--json").json["ok"]
