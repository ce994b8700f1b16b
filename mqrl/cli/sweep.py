"""`mqrl sweep`, which searches over settings or repeats a config over seeds."""

import logging
import shlex
from dataclasses import replace
from typing import Annotated, Any

from typer import Argument

from mqrl.api.logs import logging_as, reporting_failure
from mqrl.api.terminal import number
from mqrl.cli import options as o
from mqrl.cli.config import as_toml
from mqrl.cli.output import counted, one_line, print_result, table
from mqrl.config.tables import parse_assignments
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet import torchrun
from mqrl.fleet.location import RunLocation
from mqrl.run.catalog import checked_name
from mqrl.sweeps.comparing import settings_text
from mqrl.sweeps.file import SweepFile, read_sweep_file
from mqrl.sweeps.loop import Outcome, run_sweep
from mqrl.sweeps.stored import Result

log = logging.getLogger(__name__)

SHOWN_TRIALS = 30


@o.grouped
def sweep(
    file: Annotated[
        str, Argument(metavar="FILE.toml", help="A config with a sweep table.", show_default=False)
    ],
    *,
    given: o.Given,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Search over settings or seeds, and print the best config. Repeat it to resume, or to add a host."""
    with reporting_failure(None), logging_as(None, progress=False):
        torchrun.refuse_ranks()
        location, asked = RunLocation.of(*where), read_sweep_file(file, _overrides(given))
        outcome = run_sweep(replace(location, run=location.run or _name_of(asked)), asked)
        log.info("%s", _trials_text(outcome))
        if as_json or outcome.winner:
            print_result(_winner_text(outcome), _as_json(outcome), as_json=as_json)
        if outcome.left:
            log.info("Stopped, with %s left. Repeat the command to go on.", counted(outcome.left, "trial"))
        elif not outcome.winner:
            problems = [result.problem for result in outcome.sweep.results.values() if result.problem]
            raise MqrlError(
                f"No config of the sweep finished. {''.join(problems[:1])}\n"
                "A trial that failed is not tried again. Mend the cause, and pick another --run."
            )


def _overrides(given: o.Given) -> dict[str, Any]:
    """Returns the options' settings, with numbers as numbers, since they are compared and printed as TOML."""
    texts = given._replace(settings=None).overrides()
    numbers = parse_assignments(f"{key}={text}" for key, text in texts.items() if text.strip())
    return given.overrides() | numbers


def _name_of(file: SweepFile) -> str:
    try:
        return checked_name(file.path.stem)
    except BadInput as error:
        raise BadInput(f"Without --run, a sweep is named after its file. {error}") from None


def _as_json(outcome: Outcome) -> dict[str, Any]:
    stored, winner = outcome.sweep, outcome.winner

    def row(trial: int, score: float | None) -> dict[str, Any]:
        return {"run": stored.run(trial), "settings": stored.settings(trial), "score": score}

    trials = [
        row(trial, stored.results.get(trial, Result(state)).score) | {"state": state}
        for trial, state in outcome.states.items()
    ]
    return {"best": winner and row(winner.trial, winner.score), "trials": trials}


def _trials_text(outcome: Outcome) -> str:
    """Returns a table of the trials, from the best config down."""
    stored, rows = outcome.sweep, []
    for config in stored.ranking():
        mean = [number(stored.standing(config).score)] * (stored.plan.seeds > 1)
        for trial in stored.trials_of(config):
            result = stored.results.get(trial, Result(outcome.states[trial]))
            cause = f" ({one_line(result.problem.splitlines()[-1], 120)})" if result.problem else ""
            figures = [number(result.score), *mean, f"{result.steps:,}"]
            rows.append(
                [stored.run(trial), result.state, *figures, settings_text(stored.settings(trial)) + cause]
            )
    means = [">mean"] * (stored.plan.seeds > 1)
    lines = table(
        ["run", "state", f">{stored.plan.metric}", *means, ">steps", "settings"], rows[:SHOWN_TRIALS]
    )
    if len(rows) > SHOWN_TRIALS:
        lines.append(f"`mqrl runs --run {shlex.quote(stored.name)}` lists them all.")
    return "\n".join(lines)


def _winner_text(outcome: Outcome) -> str:
    """Returns the best config as TOML, under a comment on its scores."""
    if not (winner := outcome.winner):
        return ""
    stored = outcome.sweep
    before = stored.standing(winner.trial // stored.plan.seeds).score
    over = f", as the mean of {counted(winner.seeds, 'seed')}" if stored.plan.seeds > 1 else ""
    return (
        f"# The best config of the sweep {stored.name!r}, as in the run {stored.run(winner.trial)!r}.\n"
        f"# Its {one_line(stored.plan.metric.removeprefix('-'))} is {number(winner.score)} on "
        f"{counted(winner.episodes, 'fresh episode')}{over}. It was chosen with {number(before)}.\n"
        f"{as_toml(winner.config)}"
    )
