"""The options that several commands share, and those of `mqrl` itself."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from typer import Argument, Context, Exit, Option

from mqrl.algorithms import AUTO, BUILT_IN
from mqrl.config.tables import parse_assignments, run_overrides
from mqrl.errors import BadInput

_WHERE = "Where the run is"
_OPERATING = "Metrics and logs"
_LIMITS = "Limits (the first one met ends training)"

Redis = Annotated[
    str | None,
    Option(
        "--redis",
        metavar="URL",
        rich_help_panel=_WHERE,
        help="By default, a private server; `shared` serves other hosts too. Or MQRL_REDIS.",
    ),
]
Store = Annotated[
    str | None,
    Option(
        "--store",
        metavar="URL",
        rich_help_panel=_WHERE,
        help="A path or s3://bucket/prefix; by default ./runs. Or MQRL_STORE.",
    ),
]
Json = Annotated[
    bool, Option("--json", help="Print one JSON document, and nothing else, on standard output.")
]
Yes = Annotated[bool, Option("--yes", "-y", help="Go on without asking.")]

_TARGET = "A Gymnasium id, package.module:factory, file.py:factory, or a TOML config."
Target = Annotated[str | None, Argument(metavar="[TARGET]", help=_TARGET, show_default=False)]

Algo = Annotated[
    str | None,
    Option(
        "--algo",
        metavar="NAME",
        help=f"{', '.join(BUILT_IN)}, or an import path. The default, {AUTO}, chooses by the cost of a step.",
    ),
]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; `mqrl config` lists them.")
]
Version = Annotated[str, Option("--version", metavar="V", help="A number, latest, best or champion.")]
Policy = Annotated[str | None, Option("--policy", metavar="NAME", help="One of a run's several policies.")]
Simulations = Annotated[
    str | None, Option("--simulations", metavar="N", help="A move, for a search. By default, the run's.")
]

Runs = Annotated[
    list[str] | None,
    Option("--run", metavar="NAME", rich_help_panel=_WHERE, help="Once for each run. Or MQRL_RUN."),
]


class Where(NamedTuple):
    """The options that say where a run is."""

    run: Annotated[
        str | None,
        Option("--run", metavar="NAME", rich_help_panel=_WHERE, help="The run's name. Or MQRL_RUN."),
    ] = None
    redis: Redis = None
    store: Store = None


class Operating(NamedTuple):
    """The options of every command that runs roles."""

    http: Annotated[
        str | None,
        Option(
            "--http",
            metavar="[HOST:]PORT",
            rich_help_panel=_OPERATING,
            help="Serve /metrics, /healthz, /readyz and /scale, on loopback by default. Or MQRL_HTTP.",
        ),
    ] = None
    log_format: Annotated[
        str | None,
        Option(
            "--log-format",
            metavar="text|json",
            rich_help_panel=_OPERATING,
            help="Of standard error. Or MQRL_LOG_FORMAT.",
        ),
    ] = None


class Given(NamedTuple):
    """The options that give settings."""

    algo: Algo = None
    # Numbers are taken as text and read by the config, so that 1e6 and 1_000_000 work here as they do there.
    collectors: Annotated[
        str | None,
        Option(
            "--collectors",
            metavar="N|auto",
            help="Collector processes; auto, the default, follows the autoscaler.",
        ),
    ] = None
    seed: Annotated[str | None, Option("--seed", metavar="N", help="The run's seed.")] = None
    settings: Set = None
    steps: Annotated[
        str | None,
        Option("--steps", metavar="N", rich_help_panel=_LIMITS, help="The run's consumed env steps."),
    ] = None
    minutes: Annotated[
        str | None, Option("--minutes", metavar="M", rich_help_panel=_LIMITS, help="Training time.")
    ] = None
    target_return: Annotated[
        str | None,
        Option(
            "--target-return",
            metavar="R",
            rich_help_panel=_LIMITS,
            help="The mean of the last 100 training episodes; with a replay, of an evaluation.",
        ),
    ] = None

    def overrides(self) -> dict[str, Any]:
        """Returns the settings by their dotted keys."""
        named = self._asdict()
        return run_overrides(parse_assignments(named.pop("settings") or []), **named)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a `Where`, `Operating` or `Given`, which Typer then sees as the options in it."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if p.annotation in (Where, Operating, Given)}
    options = [
        option.replace(kind=option.KEYWORD_ONLY)
        for name in own
        for option in (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]])
    ]

    @functools.wraps(command)
    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(*(values.pop(field, None) for field in group._fields))
        command(**values)

    vars(call)["__signature__"] = inspect.Signature(options)
    call.__annotations__ = {option.name: option.annotation for option in options}
    return call


def count_or_auto(text: str, name: str) -> int | None:
    """Parses a whole number, and returns None for "auto"."""
    word = text.strip().lower()
    if word != "auto" and not (word.isdecimal() and len(word) < 10):
        raise BadInput(f"{name} is a whole number or auto, not {word[:40]!r}.")
    return None if word == "auto" else int(word)


def has_subcommand(context: Context) -> bool:
    """Whether a subcommand was named. If so, it gets the options that came before its name."""
    if name := context.invoked_subcommand:
        context.default_map = {name: {option: value for option, value in context.params.items() if value}}
    return bool(name)


def _print_release(asked: bool) -> None:
    if asked:
        from importlib import metadata

        found = next((d for name in ("mqrl", "mqrl-light") for d in metadata.distributions(name=name)), None)
        print(f"{found.name} {found.version}" if found else "mqrl, not installed")
        raise Exit


def before_a_command(
    version: Annotated[
        bool, Option("--version", callback=_print_release, help="Print the installed release.")
    ] = False,
) -> None:
    """Declares the options of `mqrl` itself."""
