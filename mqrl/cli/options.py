"""The options that several commands share.

The `--run` of commands that take it more than once.

`mqrl --version`.
"""

from typing import Annotated

from typer import Argument, Context, Exit, Option

from mqrl.algorithms import BUILT_IN, DEFAULT
from mqrl.errors import BadInput

_WHERE = "Where the run is"
_OPERATING = "Metrics and logs"
_LIMITS = "Limits (the first one met ends training)"

Run = Annotated[
    str | None, Option("--run", metavar="NAME", rich_help_panel=_WHERE, help="The run's name. Or MQRL_RUN.")
]
Redis = Annotated[
    str | None,
    Option(
        "--redis", metavar="URL", rich_help_panel=_WHERE, help="By default, a private server. Or MQRL_REDIS."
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
Http = Annotated[
    str | None,
    Option(
        "--http",
        metavar="[HOST:]PORT",
        rich_help_panel=_OPERATING,
        help="Serve /metrics, /healthz, /readyz and /scale, on loopback by default. Or MQRL_HTTP.",
    ),
]
LogFormat = Annotated[
    str | None,
    Option(
        "--log-format",
        metavar="text|json",
        rich_help_panel=_OPERATING,
        help="Of standard error. Or MQRL_LOG_FORMAT.",
    ),
]

_TARGET = "A Gymnasium id, package.module:factory, file.py:factory, or a TOML config."
Target = Annotated[str, Argument(metavar="TARGET", help=_TARGET, show_default=False)]
OptionalTarget = Annotated[str | None, Argument(metavar="[TARGET]", help=_TARGET, show_default=False)]

# Numbers are taken as text and read by the config, so that 1e6 and 1_000_000 work here as they do there.
Algo = Annotated[
    str | None,
    Option(
        "--algo",
        metavar="NAME",
        help=f"{', '.join(BUILT_IN)}, or an import path. The default is {DEFAULT}.",
    ),
]
Collectors = Annotated[
    str | None,
    Option(
        "--collectors",
        metavar="N|auto",
        help="Collector processes; auto, the default, follows the autoscaler.",
    ),
]
Seed = Annotated[str | None, Option("--seed", metavar="N", help="The run's seed.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; `mqrl config` lists them.")
]
Steps = Annotated[
    str | None, Option("--steps", metavar="N", rich_help_panel=_LIMITS, help="The run's consumed env steps.")
]
Minutes = Annotated[
    str | None, Option("--minutes", metavar="M", rich_help_panel=_LIMITS, help="Training time.")
]
TargetReturn = Annotated[
    str | None,
    Option(
        "--target-return",
        metavar="R",
        rich_help_panel=_LIMITS,
        help="The mean of the last 100 training episodes; with a replay, of an evaluation.",
    ),
]
Version = Annotated[str, Option("--version", metavar="V", help="A number, latest, best or champion.")]
Policy = Annotated[str | None, Option("--policy", metavar="NAME", help="One of a run's several policies.")]
Simulations = Annotated[
    str | None, Option("--simulations", metavar="N", help="A move, for a search. By default, the run's.")
]


def count_or_auto(text: str, name: str) -> int | None:
    """None is auto."""
    word = text.strip().lower()
    if word != "auto" and not (word.isdecimal() and len(word) < 10):
        raise BadInput(f"{name} is a whole number or auto, not {word[:40]!r}.")
    return None if word == "auto" else int(word)


def has_subcommand(context: Context) -> bool:
    """If it has, that gets the options that came before its name."""
    if name := context.invoked_subcommand:
        context.default_map = {name: {option: value for option, value in context.params.items() if value}}
    return bool(name)


Runs = Annotated[
    list[str] | None,
    Option(
        "--run", metavar="NAME", rich_help_panel="Where the run is", help="Once for each run. Or MQRL_RUN."
    ),
]


def _show(asked: bool) -> None:
    if asked:
        from importlib import metadata

        found = next((d for name in ("mqrl", "mqrl-light") for d in metadata.distributions(name=name)), None)
        print(f"{found.name} {found.version}" if found else "mqrl, not installed")
        raise Exit


def before_a_command(
    version: Annotated[
        bool, Option("--version", callback=_show, help="Print the installed release.")
    ] = False,
) -> None:
    """Declares the options of `mqrl` itself."""
