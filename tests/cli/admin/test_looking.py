import io
import os
import pty
import re
import select
import subprocess
import sys
import termios

import pytest
from rich.cells import cell_len

from mqrl.algorithms import built_in
from mqrl.broker.registry import Member
from mqrl.cli.app import plain_status
from mqrl.cli.output import print_result
from mqrl.cli.top import Watch, curve, frame, sparkline
from mqrl.fleet.location import RunLocation
from mqrl.run.record import write_record
from mqrl.run.reports.status import diagnose
from mqrl.store.layout import RunStore
from tests.support.rig import OFTEN
from tests.support.servers import wait_until

HOSTILE = "\x1b]0;owned\x07\x1b[2J\r\n\x9b\u202e[red]"


def collectors(count, waiting=0.0, state="collecting"):
    return [{"role": "collector", "state": state, "waiting": waiting}] * count


@pytest.mark.parametrize(
    ("idle", "workers", "limit", "advice"),
    [
        (0.05, collectors(2, 0.9), "learner", "fewer epochs"),
        (0.75, collectors(2), "collectors", "about 8"),
        (0.9, collectors(2, state="blocked"), "collectors", "None is working"),
        (0.5, collectors(20, 0.5, "waiting for credit"), "staleness", "about 10 collectors busy"),
        (0.5, collectors(2, 0.5, "waiting for room in the queue"), "staleness", "queue.max_mb"),
    ],
)
def test_the_bottleneck_comes_with_what_would_help(idle, workers, limit, advice):
    found = diagnose({"waiting": idle, "replay": None}, workers, useful=10)
    assert (found[0], advice in found[1]) == (limit, True)


@pytest.mark.parametrize(("idle", "useful", "named"), [(0.05, 2, True), (0.5, 2, False), (0.05, 0, False)])
def test_a_replay_that_its_learner_limits_is_told_what_trades_steps_for_time(idle, useful, named):
    """An offline run, which can use no collector, has no steps to trade."""
    advice = diagnose({"waiting": idle, "replay": {"replay_steps": 9}}, collectors(2), useful)[1]
    assert ("algo.samples_per_step trades steps for time" in advice) == named


def summary_of(algo, idle):
    return {"waiting": idle, "replay": None, "advice": built_in(algo).advice}


@pytest.mark.parametrize(
    ("algo", "idle", "advice"),
    [("a3c", 0.05, "algo.gradients"), ("ars", 0.05, "algo.top_share"), ("ars", 0.5, "algo.directions")],
)
def test_advice_names_settings_that_the_algorithm_has(algo, idle, advice):
    assert advice in diagnose(summary_of(algo, idle), collectors(2), useful=2)[1]


def test_collectors_that_wait_for_a_share_are_told_the_algorithms_own_setting():
    waiting = collectors(2, 0.5, "waiting for the next generation")
    assert "taken. Raise algo.directions, or lower" in diagnose(summary_of("ars", 0.5), waiting, useful=2)[1]


def test_runs_lists_every_run_and_an_unknown_one_lists_the_known(new_rig, mqrl):
    rig = new_rig()
    rig.learner()
    rig.sender().train(2)
    for name in ("broken", "new"):
        write_record(RunStore(rig.objects.store, name), rig.record)
    next((rig.objects.store.path / "broken/config").iterdir()).write_text("{")
    assert [(row["run"], row["state"], row["steps"]) for row in mqrl("runs", "--json").json] == [
        ("broken", "unreadable", None),
        ("new", "created", 0),
        ("rig", "running", 32),
    ]
    for words in ("status", "top", "workers", "queue peek", "versions gc", "pause"):
        assert "broken, new, rig" in mqrl(*words.split(), "--run", "rog", status=2).err


def test_a_finished_run_needs_no_redis(new_rig, mqrl, redis_server):
    rig = new_rig({"stop.steps": 32})
    learner = rig.learner()
    rig.sender().train(2)
    learner.join()
    redis_server.kill()
    assert mqrl("status", "--json").json["steps"]["consumed"] == 32
    for words in ("top", "workers", "runs", "queue", "queue peek", "queue dead", "queue audit", "versions"):
        assert mqrl(*words.split()).out
        assert mqrl(*words.split(), "--json").out.count("\n") == 1


def test_commands_say_when_a_live_run_is_out_of_sight(new_rig, mqrl, monkeypatch, redis_server):
    rig = new_rig(OFTEN)
    rig.learner()
    rig.sender().train(1)
    monkeypatch.delenv("MQRL_REDIS")
    wait_until(lambda: "'rig' was running at its last checkpoint" in mqrl("runs").err)
    assert "ends its workers" in mqrl("stop", typed="n\n", status=1).err
    redis_server.kill()
    assert mqrl("runs", "--redis", redis_server.url).err.count("from the store alone") == 1


def test_a_name_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "latin-1"))
    print_result("é機")
    assert written.getvalue() == b"\xe9\\u6a5f\n"


def test_what_workers_say_cannot_steer_the_terminal(new_rig, mqrl):
    rig = new_rig()
    rig.learner()
    rig.sender().train(1)
    about = dict.fromkeys(("host", "state", "problem", "pid", "rate"), HOSTILE)
    Member(rig.broker, HOSTILE).beat({"role": "collector", **about})
    Member(rig.broker, "odd").beat({"role": HOSTILE, "waiting": float("nan"), "version": [1]})
    rig.broker.command("XADD", rig.broker.keys["stream"], "*", "sender", HOSTILE, "data", HOSTILE)
    rig.wait(lambda status: status["quarantine"]["entries"])
    for words in ("status", "top", "workers", "queue dead", "queue peek"):
        text = mqrl(*words.split()).out
        assert "owned" in text
        assert all(line.isprintable() for line in text.split("\n"))


def test_status_takes_its_short_cut_only_where_the_parser_would_agree(new_rig, mqrl):
    new_rig()
    assert plain_status(["status", "--run", "a", "--json"]) == {"run": "a", "as_json": True}
    assert mqrl("status", "--run", "rig", "--json").json == mqrl("status", "--run=rig", "--json").json
    assert "Usage" in mqrl("status", "--json", "--help").out
    mqrl("status", "--run", status=2)
    code = "import atexit, sys, mqrl.cli; atexit.register(lambda: print(*sys.modules)); mqrl.cli.main()"
    words = subprocess.check_output([sys.executable, "-c", code, "status"], text=True).split()
    assert {"redis", "numpy", "pydantic", "torch", "typer"} & set(words) == {"redis"}


def test_a_frame_fits_any_terminal_and_outlasts_an_outage(new_rig, redis_server):
    rig = new_rig(OFTEN)
    rig.learner()
    rig.collector()
    rig.wait(lambda status: status["episodes"] > 3)
    for n in range(150):
        Member(rig.broker, f"w{n}").beat({"role": "collector", "host": "機械" * 9})
    watch = Watch(RunLocation.of(None, None, None))
    for width in (1, 12, 40, 80, 200):
        for height in (1, 5, 12, 24, 60):
            lines = [line.plain for line in frame(watch, width, height)]
            assert len(lines) <= height
            assert max(map(cell_len, lines)) <= width
    narrow, wide = ("\n".join(line.plain for line in frame(watch, width, 30)) for width in (45, 200))
    for words in ("return", "steps/s", "queue", "lag", "┤", "more workers"):
        assert (words in narrow, words in wide) == (True, True)
    assert ("pid" in narrow, "pid" in wide) == (False, True)
    redis_server.kill()
    watch.refresh()
    assert "Cannot use Redis" in "".join(line.plain for line in frame(watch, 200, 24))


def test_charts_put_their_points_where_they_belong():
    assert sparkline([9, 0, 7, 14], 3) == "▁▅█"
    assert curve([(0, 0), (700, 7)], 7, 3) == ["7 ┤  ⡠⠊", "0 ┤⡠⠊  ", "   0700 steps"]


def test_top_draws_on_a_terminal_and_gives_it_back(new_rig):
    rig = new_rig()
    rig.learner()
    rig.sender().train(1)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    before, shown = termios.tcgetattr(theirs), bytearray()
    command = [sys.executable, "-m", "mqrl", "top"]

    def shows(text):
        shown.extend(os.read(ours, 65536) if select.select([ours], [], [], 0)[0] else b"")
        return text in shown

    env = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=env) as top:
        try:
            wait_until(lambda: shows(b"q quits"), 60)
            os.write(ours, b"q")
            wait_until(lambda: shows(b"\x1b[?1049l"))
            assert top.wait(30) == 0
        finally:
            top.kill()
    assert re.search(r"(?s)rig: .*running.*[▁█]", shown.decode())
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)
