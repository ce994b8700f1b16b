"""Episode metrics, from each kind of copy through a segment to the learner's means, and in evaluation."""

from contextlib import closing

import numpy as np
import pytest

from mqrl.envs.metrics import EpisodeMetrics
from mqrl.errors import BadInput, Corrupt
from mqrl.evaluator.scoring import Scorer
from mqrl.learner.progress import Charts
from mqrl.run.actors import check_envs, make_envs
from mqrl.run.configure import load_config
from tests.gateway import offline
from tests.support.metric_envs import KINDS, info_at, metrics_of
from tests.support.probing import probed
from tests.support.scheduling import slow_except
from tests.support.small_runs import small_run

ENVS = "tests.support.metric_envs"
APART = {"collector__vector": "process"}
CASES = {
    "in one process": ("Errand", "ppo", {}, {}),
    **{mode: ("errands", "ppo", {"mode": mode}, {}) for mode in ("NEXT_STEP", "SAME_STEP", "DISABLED")},
    "at their own pace": ("Errand", "dqn", {}, APART),
    "apart and in step": ("Errand", "ppo", {}, {**APART, "staleness__lockstep": True}),
    "gradients": ("Errand", "a3c", {}, {}),
    "perturbations": ("Errand", "ars", {}, {}),
    "agents": ("Crew", "ppo", {}, {}),
    "agents apart": ("Crew", "ppo", {}, APART),
}


def errand_run(env="Errand", algo="ppo", kwargs=None, kinds=KINDS, **settings):
    return small_run(f"{ENVS}:{env}", algo, kwargs, env__episode_info=kinds, collector__envs=3, **settings)


def summary_of(run):
    return run.learner.save("running", 0).state["summary"]


@pytest.mark.parametrize("case", slow_except(CASES, "in one process"))
def test_each_episode_has_its_own_metrics_in_training_and_in_evaluation(case):
    *what, settings = CASES[case]
    run = errand_run(*what, **settings)
    metrics, lengths = EpisodeMetrics(run.config.env.episode_metrics), []
    try:
        while len(set(lengths)) < 3:
            segments = run.generation()
            for segment in segments:
                own = segment["episodes"][:, 1].tolist()
                assert metrics.decode(segment, range(len(own))) == [metrics_of(n) if n else {} for n in own]
                lengths += filter(None, own)
            run.update(*segments)
    finally:
        getattr(run, "close", bool)()
    recent = lengths[-100:]
    assert summary_of(run)["recent_episodes"] == len(recent)
    assert summary_of(run)["info"] == pytest.approx(
        {key: np.mean([metrics_of(n).get(key, 0) for n in recent]) for key in [*KINDS, "is_success"]}
    )

    with closing(make_envs(run.record, 3, 0, bool)) as envs:
        check_envs(run.record, envs)
        score = Scorer(run.record, envs, bool).score(run.version(), 7)
    assert len(set(score.lengths)) > 1
    assert score.metrics == [metrics_of(n) for n in score.lengths]


def test_the_means_are_charted_and_saved_and_a_resume_may_change_the_list():
    run = errand_run()
    run.update(run.collect())
    means, queued = summary_of(run)["info"], run.message()
    Charts.observe(charts := run.learner.charts, [], {"loss": 0})
    charts.add_row(run.learner.intake.ledger, run.steps)
    assert charts.rows[-1]["scalars"]["episodes/is_success"] == means["is_success"] > 0
    run.restart()
    assert summary_of(run)["info"] == means

    run.restart(record=errand_run(kinds={"cost": "max", "left": "last"}).record)
    assert summary_of(run)["info"] == {}
    run.update(segment := run.accept(queued))
    assert summary_of(run)["info"].keys() == {"left", "is_success"}  # and no sum passes for a max

    for damaged in (np.zeros(3), np.full((1, 3), np.nan), np.full((1, 3), 1e200)):
        with pytest.raises(Corrupt, match="'metrics'"):
            run.record.schema.check(segment | {"metrics": damaged}, run.record.schema.steps(segment))


def test_a_gateway_reports_the_metrics_of_whole_training_episodes():
    gateway = offline.OfflineGateway({"env.episode_info": KINDS}).grant()
    for length, how in ((3, {}), (4, {"partial": True}), (4, {"train": False}), (2, {})):
        episode = gateway.open(**how)
        for t in range(1, length + 1):
            info = info_at(t, length) | {"cost": t} | ({"is_success": True} if t == length == 3 else {})
            gateway.ask((offline.closing if t == length else offline.stepping)(episode, info=info))
    [(_, arrays)] = gateway.segments()
    metrics = EpisodeMetrics({**KINDS, "is_success": "last"})
    assert (len(arrays["episodes"]), metrics.decode(arrays, [0, 1])) == (2, [metrics_of(3), metrics_of(2)])


def test_check_names_a_key_that_never_appears_or_is_no_number():
    settings = {"env.info": ["sped"], "env.episode_info": {"name": "last", "arm": {"angle": "Max"}}}
    found = probed(f"{ENVS}:Errand", settings | {"eval.metric": "success"}, thorough=True)["findings"]
    assert [(own["status"], own["text"]) for own in found if own["name"] == "info"] == [
        ("warning", "'sped' is charted, and never appeared in `info`. Did you mean 'speed'?"),
        ("warning", "'success' is charted, and never appeared in `info`. Did you mean 'is_success'?"),
        (
            "warning",
            "'name' was 'text', which is no finite number, and is not charted. Give one number or a bool.",
        ),
        ("ok", "charts is_success, arm.angle"),
    ]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"env.episode_info": ["cost"]}, "what to take of each key"),
        ({"env.episode_info.cost": "total"}, "last, sum, mean, max"),
        ({"env.episode_info.length": "last"}, "another meaning"),
        ({"eval.metric": "is_sucess"}, "Did you mean 'is_success'"),
    ],
)
def test_a_wrong_metric_is_refused(settings, complaint):
    with pytest.raises(BadInput, match=complaint):
        load_config("CartPole-v1", settings)
