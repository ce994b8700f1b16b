"""`mqrl keys`, which makes the keys of a gateway and its clients."""

from typing import Annotated

from typer import Argument

from mqrl.api.files import user_path
from mqrl.cli import options as o
from mqrl.cli.output import print_result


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

    path = user_path(folder)
    files = [str(file) for file in make_keys(path, clients or ["client"])]
    text = f"Start gateways with --keys {path}, and give each client its own file:"
    print_result("\n  ".join([text, *files]), {"folder": str(path), "clients": files}, as_json=as_json)
