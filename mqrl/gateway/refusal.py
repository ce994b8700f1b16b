"""An error that goes to a client. docs/gateway-protocol.md lists the codes."""

from typing import Any


class Refusal(Exception):
    def __init__(self, code: str, message: str) -> None:
        self.code, self.message = code, message


def busy(reason: str) -> Refusal:
    return Refusal("busy", f"The gateway is {reason}. Send the same request again.")


def shown(value: Any) -> str:
    """A client's value in few words, however large or deep it is."""
    if isinstance(value, str):
        return repr(value[:40])
    if isinstance(value, int | float):
        return str(value).lower()
    kinds = {type(None): "nil", list: "an array", dict: "a map", bytes: "binary data"}
    return kinds.get(type(value), "an extension type")
