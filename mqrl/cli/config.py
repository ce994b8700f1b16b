"""`mqrl config`, which prints the effective settings as TOML."""

import logging
from typing import Any

import tomli_w

from mqrl.algorithms import BUILT_IN
from mqrl.api.terminal import CONTROL
from mqrl.cli import options as o
from mqrl.cli.output import print_result
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.choosing import choice_lines, needs_probe, probe_and_choose
from mqrl.fleet.location import RunLocation
from mqrl.fleet.revising import Revised, implied_lengths, revise
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.gateway.protocol import external_spec
from mqrl.run.record import open_run, read_record
from mqrl.store.layout import RunStore

log = logging.getLogger(__name__)


@o.grouped
def config(target: o.Target = None, *, given: o.Given, where: o.Where, as_json: o.Json = False) -> None:
    """Print the config that `train` would use, or a run's own, as TOML that `train` accepts."""
    location = RunLocation.of(*where)
    overrides = given.overrides()
    if target is not None:
        stored = read_record(RunStore(location.store, location.run)) if location.run else None
        revised = revise(target, overrides, stored, store=location.store)
        if revised.config.external:
            external_spec(revised.config)
        elif ":" not in revised.config.env.target:
            from mqrl.envs.ids import look_up

            look_up(revised.config.env.target, ())
        revised = _with_choices(revised) if not stored and needs_probe(revised) else revised
        effective, implied = revised.config, implied_lengths(revised)
    elif overrides:
        raise BadInput(
            "Settings need a TARGET to apply to, as in: mqrl config CartPole-v1 --set algo.lr=1e-3"
        )
    else:
        effective, implied = open_run(location.store, location.run)[1].config, []
    table, written = effective.table(), effective.table()
    for name in implied:  # so that the file's decays follow another --steps, as the defaults do
        del written["algo"][name]["steps"]
    print_result(as_toml(_without_nulls(written)), table, as_json=as_json)


def as_toml(table: dict[str, Any]) -> str:
    """Returns a table as TOML that is safe to print."""
    # Control codes can only be inside strings there, where TOML has an escape of its own for them.
    return CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", tomli_w.dumps(table)).rstrip()


def _with_choices(revised: Revised) -> Revised:
    """Makes the choices of `train`. A host that cannot run the environment still gets a config."""
    try:
        with Supervisor() as supervisor:
            revised = probe_and_choose(revised, supervisor)[0]
    except Interrupted:
        raise MqrlError("Stopped before the probe had ended.") from None
    except MqrlError as error:
        log.warning("These settings lack the choices that follow from the probe. %s", error)
    for line in choice_lines(revised):
        log.info("%s", line)
    return revised


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """Replaces each None with "auto" or "none", since TOML has no null.

    Where such a word would be taken for a name, the key is dropped instead.
    """
    own_algorithm = table["algo"]["name"] not in BUILT_IN

    def spelt(section: str, key: str, value: Any) -> Any:
        if value is not None or section == "start" or (section == "algo" and own_algorithm):
            return _dropping_nulls(value)
        return (
            "auto"
            if key in ("count", "threads", "max_mb", "every_s", "reward_scale", "value_range", "hindsight")
            else "none"
        )

    return _dropping_nulls(
        {
            name: {key: spelt(name, key, value) for key, value in section.items()}
            if isinstance(section, dict)
            else section
            for name, section in table.items()
        }
    )


def _dropping_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dropping_nulls(item) for key, item in value.items() if item is not None}
    return [_dropping_nulls(item) for item in value] if isinstance(value, list) else value
