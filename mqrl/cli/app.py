"""The list of commands, and how one is run and its errors are shown."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from mqrl.api.terminal import say, showing_logs
from mqrl.errors import MqrlError

if TYPE_CHECKING:
    from typer import Typer

# MODULE.NAME of a function or a Typer. Only the wanted module is imported, as imports take most of the time.
_COMMANDS = {
    "Train": "check.check train.train train.init sweep.sweep keys.keys",
    "Run one role": "train.learner train.collector train.evaluator train.gateway train.autoscaler",
    "Look": "listings.status top.top listings.workers listings.runs queue.queue versions.versions "
    "config.config charts.plot charts.events track.track",
    "Steer": "set.set_ steer.pause steer.resume steer.stop steer.scale steer.block steer.unblock",
    "Take the policy home": "eval.eval_ eval.export play.play",
}


def make_app(wanted: str | None = None) -> "Typer":
    """Builds the Typer app with the `wanted` command alone, if that exists, or else with all commands."""
    from typer import Typer

    from mqrl.cli.options import before_a_command

    app = Typer(
        help="Distributed reinforcement learning as a message-queue pipeline.",
        callback=before_a_command,  # also keeps a lone command under its name
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    listed = [(panel, *path.split(".")) for panel, paths in _COMMANDS.items() for path in paths.split()]
    for panel, module, name in [row for row in listed if row[2].removesuffix("_") == wanted] or listed:
        command = _command(module, name)
        if isinstance(command, Typer):
            app.add_typer(command, name=name, rich_help_panel=panel)
        else:
            app.command(name.removesuffix("_"), rich_help_panel=panel)(command)
    return app


def plain_status(words: list[str]) -> dict[str, Any] | None:
    """Parses a simple `mqrl status` without Typer, and returns None for any other command line.

    Importing Typer, and pydantic for its parser, would add half to the time that scripts wait.
    """
    if words[:1] != ["status"]:
        return None
    arguments: dict[str, Any] = {}
    for word in (rest := iter(words[1:])):
        if word == "--json":
            arguments["as_json"] = True
        elif word in ("--run", "--redis", "--store") and (value := next(rest, None)) is not None:
            arguments[word[2:]] = value
        else:
            return None
    return arguments


def run(after_imports: Callable[[], None] = lambda: None) -> None:
    """Runs the command in `sys.argv`, and exits with its status. An expected error shows no traceback."""
    try:
        command = _wanted(sys.argv[1:])
        del sys.argv[1:]  # a user's code may run in this process, and parse them
    except KeyboardInterrupt:
        sys.exit("Stopped before anything had started.")
    after_imports()
    try:
        with showing_logs():
            command()
        sys.exit(0)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `mqrl status | head -1`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except MqrlError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except Exception as error:
        from mqrl.config.packages import as_left_out
        from mqrl.fleet.supervisor import Interrupted

        if lack := as_left_out(error):
            say(f"error: {lack}")
            sys.exit(lack.exit_status)
        if not isinstance(error, Interrupted):
            raise
        say("Stopped before anything had started.")


def _wanted(words: list[str]) -> Callable[[], object]:
    """Imports the command that `words` name, and returns a function that runs it."""
    if (arguments := plain_status(words)) is None:
        return partial(make_app(next(iter(words), None)), words, prog_name="mqrl")
    from mqrl.cli.status import show_status

    return partial(show_status, **arguments)


def _command(module: str, name: str) -> Any:
    return getattr(__import__(f"mqrl.cli.{module}", fromlist=[name]), name)
