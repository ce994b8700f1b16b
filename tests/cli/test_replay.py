import mqrl
from tests.fleet.commands import NO_EVALUATOR, SMALL, balances, settings

DQN = ["--algo", "dqn", *SMALL, *settings("algo.warmup_steps=64", "algo.samples_per_step=2")]


def test_a_run_keeps_an_archive_from_which_only_a_run_of_the_same_spaces_trains_offline(shell):
    keep = settings("archive.enabled=true")
    words = ["train", "CartPole-v1", *DQN, *NO_EVALUATOR, "--json"]
    source = shell.run(*words, *keep, "--run", "source", "--steps", 320).json
    segments = list(mqrl.read_archive("source", store=shell.folder / "runs"))
    assert balances(source)
    assert sum(segment["valid"].sum() for segment in segments) == source["steps"]["consumed"] >= 320

    offline = settings("start.archive=source", "algo.offline=true")
    heir = shell.run(*words, *offline, "--run", "heir", "--steps", 640).json
    assert (heir["state"], heir["updates"], heir["steps"]["produced"]) == ("finished", 10, 0)
    assert heir["replay"]["replay_steps"] == source["steps"]["consumed"]
    assert heir["replay"]["samples_per_step"] == 2
    assert "takes no collectors" in shell.run("collector", "--run", "heir", status=2).err

    other = shell.run("train", "Acrobot-v1", *DQN, *offline, "--run", "other", status=2).err
    assert "The archive of 'source' does not fit this run" in other
    assert "Discrete(2) -> Discrete(3)" in other
    missing = shell.run(*words, *settings("start.archive=sourse"), "--run", "other", status=2).err
    assert "holds no run 'sourse'" in missing
    assert "Traceback" not in other + missing
    assert not (shell.folder / "runs" / "other").exists()
