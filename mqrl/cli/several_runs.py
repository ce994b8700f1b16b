"""The `--run` of commands that take it more than once."""

from typing import Annotated

from typer import Option

from mqrl.fleet.place import Place
from mqrl.run.record import Record, open_run
from mqrl.store.layout import RunStore

Runs = Annotated[
    list[str] | None,
    Option(
        "--run", metavar="NAME", rich_help_panel="Where the run is", help="Once for each run. Or MQRL_RUN."
    ),
]


def open_runs(names: list[str] | None, redis: str | None, store: str | None) -> list[tuple[RunStore, Record]]:
    places = [Place.of(name, redis, store) for name in names or [None]]  # type: ignore[list-item]
    return [open_run(places[0].store, name) for name in dict.fromkeys(place.run for place in places)]
