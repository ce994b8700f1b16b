"""The results of `mqrl check`, as its child processes report them."""

from typing import Literal, TypedDict


class Finding(TypedDict):
    """One line of `mqrl check`."""

    name: str
    status: Literal["ok", "warning", "failed"]  # training works in spite of a warning
    text: str  # what was found and, unless it is ok, the fix


def ok(name: str, text: str) -> Finding:
    return Finding(name=name, status="ok", text=text)


def warning(name: str, text: str) -> Finding:
    return Finding(name=name, status="warning", text=text)


def failed(name: str, text: str) -> Finding:
    return Finding(name=name, status="failed", text=text)
