"""`mqrl --version`."""

from typing import Annotated

from typer import Exit, Option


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
