import sys

import pytest

from benchmarks import speed, table
from benchmarks.comparisons import LIBRARIES, MQRL, W1, W2, W4, W6, Target
from benchmarks.processes import BenchmarkError
from benchmarks.results import Part, figure, load, save
from benchmarks.workloads import Run

SB3, FACTORY, RLLIB = LIBRARIES[1:4]
CAP_S = 60.0


def part(runs):
    return Part("a CPU, 2 cores", {MQRL: {"mqrl": "1"}}, 3, runs)


def rates(*steps_per_s):
    return [Run(seed, 2 * rate, 2.0, peak_pss_mb=100.0) for seed, rate in enumerate(steps_per_s)]


def times(*seconds):
    return [Run(seed, 1000, taken, solved=taken < CAP_S) for seed, taken in enumerate(seconds)]


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["speed", *map(str, words)])
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return speed.main()


@pytest.mark.parametrize(("bar", "result"), [(1.5, "met"), (1.7, "missed")])
def test_a_speed_is_held_against_the_median_of_the_fastest_peer(bar, result):
    runs = {MQRL: rates(10, 800, 900), SB3: rates(400, 400, 9000), FACTORY: rates(1, 500, 500)}
    _, against, ratio, _, verdict = table.judge(Target(W4, (SB3, FACTORY), bar), {"w4": part(runs)})
    assert (against.endswith(FACTORY), ratio, verdict) == (True, "1.60", result)


def test_one_unsolved_seed_of_ours_misses_the_target_whatever_the_median():
    results = {"w2": part({MQRL: times(1, 1, CAP_S), SB3: times(30, 30, 30)})}
    assert table.judge(Target(W2, (SB3,), 1 / 3), results)[-1] == "missed: a seed is unsolved"


def test_a_peer_that_was_stopped_at_its_limit_is_shown_as_a_bound():
    results = {"w2": part({MQRL: times(3, 3, 3), RLLIB: times(20, CAP_S, CAP_S)})}
    assert table.cell(W2, figure(results, W2, RLLIB)) == "over 60.0 (20.0 to over 60.0), 1 of 3 solved"
    assert table.judge(Target(W2, (RLLIB,), 1 / 2), results)[2:] == ["under 0.05", "0.5 or less", "met"]


def test_no_target_is_judged_on_fewer_runs_than_were_planned():
    results = {"w1": part({MQRL: rates(900, 900, 900), SB3: rates(1, 1)})}
    assert table.judge(Target(W1, (SB3,), 2.5), results)[-1] == "runs are missing"


def test_a_peer_that_runs_only_the_first_round_of_w6_has_no_runs_missing(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.peers.peer.Peer.versions", lambda peer: {peer.folder: "1"})
    runners = dict.fromkeys((MQRL, SB3, FACTORY), lambda seed: Run(seed, 10, 1.0, solved=True))
    assert speed.measure({W6[0].workload: runners}, None, tmp_path / "speed.json")
    results = load(tmp_path / "speed.json")
    assert [len(runs) for runs in results[W6[0].workload].runs.values()] == [3, 1, 3]
    assert table.judge(Target(W6[0], (SB3, FACTORY), 1), results)[-1] == "met"


def test_runs_take_turns_and_a_failure_loses_no_other_run(tmp_path):
    file, order = tmp_path / "speed.json", []
    save({"w2": (earlier := part({MQRL: times(1, 2, 3)})), "w1": part({SB3: rates(5, 5, 5)})}, file)

    def runner(name):
        def run(seed):
            order.append(f"{name}{seed}")
            if order[-1] == "b2":
                raise BenchmarkError("It died.")
            return Run(seed, 10, 1.0)

        return run

    assert not speed.measure({"w1": {"a": runner("a"), "b": runner("b")}}, None, file)
    results = load(file)
    assert order == ["a1", "b1", "b2", "a2", "a3", "b3"]
    seeds = {name: [run.seed for run in runs] for name, runs in results["w1"].runs.items()}
    assert (seeds, results["w2"]) == ({"a": [1, 2, 3], "b": [1, 3]}, earlier)


def test_the_table_and_the_chart_are_rebuilt_from_the_json(tmp_path, monkeypatch):
    w1 = part({MQRL: rates(3000, 3000, 3000), SB3: rates(900, 1000, 1100)})
    save({"w1": w1, "w2": part({MQRL: times(3, 3, 3), RLLIB: times(*[CAP_S] * 3)})}, tmp_path / "speed.json")
    assert command(monkeypatch, "--rebuild", "--out", tmp_path) == 0
    text = (tmp_path / "speed.md").read_text()
    assert f"| {SB3} | 3.00 | 2.8 or more | met |" in text
    assert "over 60 s, 0 of 3 solved" in text
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "complaint"), [(None, "no run has been saved"), ("[1]", "holds no results")]
)
def test_rebuilding_from_anything_else_says_so(text, complaint, tmp_path, monkeypatch, capsys):
    if text:
        (tmp_path / "speed.json").write_text(text)
    assert command(monkeypatch, "--rebuild", "--out", tmp_path) == 1
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("w9", "no workload 'w9'; choose from w1"),
        ("w4 --only rllib", "rllib cannot run w4"),
        ("--rounds 0", "at least 1"),
        ("w1 --rebuild", "runs nothing"),
    ],
)
def test_a_wrong_command_line_is_refused(words, complaint, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        command(monkeypatch, *words.split())
    assert complaint in capsys.readouterr().err
