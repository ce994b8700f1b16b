"""The list of commands, and what an error looks like."""

import sys
from collections.abc import Callable

import typer

from mqrl.cli import charting, checking, looking, running, taking
from mqrl.cli.terminal import say, showing_logs
from mqrl.errors import MqrlError
from mqrl.fleet.supervisor import Interrupted

app = typer.Typer(
    help="Distributed reinforcement learning as a message-queue pipeline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Train": (checking.check, running.train, running.init),
    "Run one role": (running.learner, running.collector, running.evaluator),
    "Look": (looking.status, looking.config, charting.plot, charting.events),
    "Take the policy home": (taking.eval_, taking.export),
}

for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(_command.__name__.removesuffix("_"), rich_help_panel=_panel)(_command)


def run() -> None:
    try:
        with showing_logs():
            app(prog_name="mqrl")
    except Interrupted:
        say("Stopped before anything had started.")
    except MqrlError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
