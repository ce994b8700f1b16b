"""`mqrl config`, which prints the effective settings as TOML."""

from typing import Any

import tomli_w

from mqrl.algorithms import BUILT_IN
from mqrl.api.terminal import CONTROL
from mqrl.cli import options as o
from mqrl.cli.output import print_result
from mqrl.errors import BadInput
from mqrl.fleet.location import RunLocation
from mqrl.fleet.revising import implied_lengths, revise
from mqrl.run.record import open_run, read_record
from mqrl.store.layout import RunStore


@o.grouped
def config(target: o.Target = None, *, given: o.Given, where: o.Where, as_json: o.Json = False) -> None:
    """Print the config that `train` would use, or a run's own, as TOML that `train` accepts."""
    location = RunLocation.of(*where)
    overrides = given.overrides()
    if target is not None:
        stored = read_record(RunStore(location.store, location.run)) if location.run else None
        revised = revise(target, overrides, stored)
        effective, implied = revised.config, implied_lengths(revised)
        if effective.external:
            from mqrl.gateway.protocol import external_spec

            external_spec(effective)
        elif ":" not in effective.env.target:
            from mqrl.envs.ids import look_up

            look_up(effective.env.target, ())
    elif overrides:
        raise BadInput(
            "Settings need a TARGET to apply to, as in: mqrl config CartPole-v1 --set algo.lr=1e-3"
        )
    else:
        effective, implied = open_run(location.store, location.run)[1].config, []
    table, written = effective.table(), effective.table()
    for name in implied:  # so that the file's decays follow another --steps, as the defaults do
        del written["algo"][name]["steps"]
    # Control codes can only be inside strings there, where TOML has an escape of its own for them.
    toml = CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", tomli_w.dumps(_without_nulls(written)))
    print_result(toml.rstrip(), table, as_json=as_json)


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
            if key in ("count", "threads", "max_mb", "every_s", "reward_scale", "value_range")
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
