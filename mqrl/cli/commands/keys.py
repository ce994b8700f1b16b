"""`mqrl keys`."""

from typing import Annotated

from typer import Argument

from mqrl.cli import options as o
from mqrl.cli.files import user_path
from mqrl.cli.terminal import answer


def keys(
    folder: Annotated[str, Argument(metavar="FOLDER", help="Where the keys are kept.", show_default=False)],
    clients: Annotated[
        list[str] | None,
        Argument(metavar="[CLIENT]...", help="Names to make keys for; by default, `client`."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Make CURVE keys for a gateway and its clients, or add clients to a folder of them."""
    from mqrl.gateway.keys import make_keys  # few commands need ZeroMQ

    place = user_path(folder)
    files = [str(file) for file in make_keys(place, clients or ["client"])]
    text = f"Start gateways with --keys {place}, and give each client its own file:"
    answer("\n  ".join([text, *files]), {"folder": str(place), "clients": files}, as_json=as_json)
