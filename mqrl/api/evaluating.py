"""Scores a version in a child process, for `mqrl.evaluate` and `mqrl eval` alike."""

import contextlib
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field

from mqrl.api.background import passed_on
from mqrl.api.files import replacing, user_path
from mqrl.api.objects import named_settings, recall
from mqrl.api.terminal import listed_numbers, number, say, showing_logs
from mqrl.config.objects import names_in, require_held
from mqrl.config.section import Settings
from mqrl.config.settings import require_python_environment
from mqrl.config.tables import differences, merge
from mqrl.config.validation import validate
from mqrl.errors import BadInput
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.fleet.task import edited_files
from mqrl.run.configure import evaluation_settings
from mqrl.run.record import open_run
from mqrl.run.stored.code import has_project, with_shipped_code
from mqrl.run.worker import temporary_slot


@dataclass(frozen=True)
class Report:
    """A version's score, with the fields that `mqrl eval --json` prints. `print` puts it into sentences."""

    run: str
    version: int
    episodes: int
    mean: float
    interval: list[float] | None  # the mean's, at 95%
    returns: list[float] = field(repr=False)
    lengths: list[int] = field(repr=False)
    info: dict[str, float]  # the mean of each episode metric
    cut: int  # the episodes that reached `eval.max_episode_steps`
    sample: bool  # whether the figures above are of sampled actions
    sampled: dict[str, Any] | None  # the `mean` and `info` of sampled play, where greedy play fell short
    advice: str | None
    policies: dict[str, float | None] | None = field(repr=False)
    match: dict[str, Any] | None = field(repr=False)
    video: dict[str, Any] | None = field(repr=False)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Has a notebook show the sentences too."""
        printer.text(str(self))

    def __str__(self) -> str:
        count, returns = self.episodes, self.returns
        how = ", with sampled actions," if self.sample else ", with greedy actions," if self.sampled else ""
        lines = [f"Version {self.version} of {self.run!r}{how} scores {number(self.mean)}"]
        if self.interval:
            low, high = map(number, self.interval)
            lines[0] += f" (95% interval {low} to {high}) over {count:,} episodes."
            lines.append(
                f"Returns run from {number(min(returns))} to {number(max(returns))}; "
                f"episodes last {number(sum(self.lengths) / count)} steps on average."
            )
        else:
            lines[0] += f" in one episode of {self.lengths[0]:,} steps."
        lines += [f"On average: {listed_numbers(self.info)}."] if self.info else []
        if match := self.match:
            rival = match["against"] if isinstance(match["against"], str) else f"version {match['against']}"
            lines.append(
                f"Against {rival} it takes {match['score']:.1%} of the points ({match['elo']:+.0f} Elo): "
                f"{match['wins']:,} wins, {match['draws']:,} draws and {match['losses']:,} losses."
            )
        lines += [f"  {name}: {number(mean)}" for name, mean in (self.policies or {}).items()]
        if self.cut:
            limit = f"eval.max_episode_steps = {max(self.lengths):,}"
            lines.append(f"{self.cut:,} of {count:,} had not ended at {limit}.")
        if sampled := self.sampled:
            metrics = f" ({listed_numbers(sampled['info'])})" if sampled["info"] else ""
            lines.append(f"With sampled actions it scores {number(sampled['mean'])}{metrics}.")
        lines += [self.advice] if self.advice else []
        if video := self.video:
            lines.append(
                f"Wrote {video['file']}: {video['frames']:,} frames, return {number(video['return'])}."
            )
        return "\n".join(lines)


class Question(Settings):
    """What an evaluation is asked to play."""

    version: str
    episodes: int | None = Field(ge=1, le=100_000)
    sample: bool
    seed: int | None = Field(ge=0, le=2 * 10**9)  # some simulators take no seed past 2**31
    policy: str | None
    against: str | None
    simulations: int | None
    video: str | None


def evaluate(
    run: str | None = None,
    store: str | os.PathLike[str] | None = None,
    version: int | str = "latest",
    *,
    episodes: int | None = None,
    sample: bool = False,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    video: str | os.PathLike[str] | None = None,
    policy: str | None = None,
    against: int | str | None = None,
    simulations: int | None = None,
    redis: str | None = None,
) -> Report:
    """Scores a version on fixed seeds, as `mqrl eval` does, and changes nothing in the run.

    `sample` draws each action as training does. Episode n has the seed `seed + n`. `settings` may change the
    environment, as with {"env.kwargs.wind": 2}.
    """
    texts = {"version": version, "against": against, "video": video}
    asked = {
        "episodes": episodes,
        "sample": sample,
        "seed": seed,
        "policy": policy,
        "simulations": simulations,
    }
    question = validate(Question, asked | {k: None if v is None else str(v) for k, v in texts.items()})
    try:
        with showing_logs():
            report = report_on(RunLocation.of(run, redis, store), question, named_settings(settings or {}))
    except Interrupted as stop:
        raise passed_on(stop.signal) from None
    if report.advice and report.sampled:
        say(f"Greedy play scores {number(report.mean)}, and sampled play {number(report.sampled['mean'])}.")
        say(report.advice)
    return report


def report_on(location: RunLocation, question: Question, overrides: Mapping[str, Any]) -> Report:
    """Checks a question, and has a child answer it. Raises Interrupted after a signal."""
    objects, record = open_run(location.store, location.run)
    if record.shipped and not has_project(record):
        say("The project is not on this host, so this plays the code that was shipped with the run.")
        record = with_shipped_code(objects, record)
    require_python_environment(record.config)
    config = record.config.evaluated(given := evaluation_settings(overrides))
    recall(table := config.table())
    require_held(table["env"])
    if edited := [file.name for file in edited_files(record) if Path(file.path).exists()]:
        say(f"This plays the code as it is now. The run trained on another version of {', '.join(edited)}.")
    trained_on = record.config.at_stage().env.kwargs
    if record.config.eval.kwargs and (changes := differences(trained_on, config.env.kwargs)):
        listed = ", ".join(f"{key}: {text}" for key, text in changes.items())
        say(f"The run has eval.kwargs, so this plays a variant ({listed}).")
    if question.policy is not None:
        record.policy(question.policy)
    if (against := question.against) is not None and not record.mapping:
        raise BadInput(
            f"--against needs an environment with several agents, and {config.env.target} has one."
        )
    default = "random" if config.selfplay.enabled else None
    request = question.model_dump() | {
        "store": location.store.url,
        "run": objects.run,
        "episodes": question.episodes or config.eval.episodes,
        "against": default if against is None else against.strip().lower(),
        "settings": given,
        "objects": list(names_in(table)),
    }
    video = question.video
    with (
        contextlib.nullcontext() if video is None else replacing(video, (".mp4", ".gif")) as draft,
        temporary_slot(location.live_broker(objects, record), config, "eval") as slot,
        Supervisor() as supervisor,
    ):
        request |= {"slot": slot, "video": draft and str(draft)}
        ask = functools.partial(supervisor.ask, "scorer", headline="The evaluation failed.")
        if draft and config.collector.vector == "process":  # the filmed copy needs a process too
            filmed = ask(request | {"episodes": 0})
            result = ask(request | {"video": None}) | filmed
        else:
            result = ask(request)
    if video is not None:
        result = merge(result, {"video": {"file": str(user_path(video))}})
    return Report(run=objects.run, **result)
