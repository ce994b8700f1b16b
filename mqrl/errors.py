"""The failures that mqrl explains itself. Each message says what was wrong, where, and what to do."""

import difflib
import os
import signal
import traceback
from collections.abc import Iterable
from pathlib import Path

RETRY_REVOKED_S = 600.0  # long enough for new keys or a mended policy to arrive
RETRY_NEVER_GRANTED_S = 10.0  # a server that has just started may not have read its users yet


class MqrlError(Exception):
    """A failure at run time, shown without a traceback."""

    exit_status = 1


class BadInput(MqrlError):
    """A mistake in a command, a config or a name."""

    exit_status = 2


class Unavailable(MqrlError):
    """Redis or the store failed. Trying again may work."""


class Refused(Unavailable):
    """Redis or the store turned a request down, and will go on doing so until somebody changes something.

    That change may be under way, as when keys are rotated, so the request is worth repeating for `retry_s`.
    """

    def __init__(self, message: str, retry_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_s = retry_s

    @classmethod
    def for_now(cls, message: str, *, worked_before: bool) -> "Refused":
        """Builds a refusal that the server's owner could lift while the role goes on."""
        return cls(message, RETRY_REVOKED_S if worked_before else RETRY_NEVER_GRANTED_S)


class Missing(MqrlError):
    """The store answered, and has no object under that key."""


class Corrupt(MqrlError):
    """The bytes are damaged, or are not what they claim to be."""


class NewerFormat(MqrlError):
    """A later release wrote this. It is not `Corrupt`, so that nothing skips it or replaces it."""


class Crashed(Exception):
    """The user's code failed in another process. The message is its traceback, or says how that ended."""


def user_traceback(error: BaseException) -> str:
    """Formats a traceback without mqrl's own frames on top, if the failure is in other code."""
    if isinstance(error, Crashed):
        return str(error)
    package = f"{Path(__file__).parent}{os.sep}"
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((package, "<frozen")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()


def cause_of_exit(status: int) -> str:
    """Returns a sentence on how a process ended. A negative status is a signal's number."""
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"It was ended by {name}." if status < 0 else f"It exited with status {status}."


def require_format(found: object, newest: int, what: str) -> None:
    """Raises NewerFormat unless `found` is a format number from 1 to `newest`."""
    if type(found) is not int or not 1 <= found <= newest:
        raise NewerFormat(
            f"{what} is in format {found!r:.20}, and this mqrl reads format {newest}. Upgrade mqrl."
        )


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the closest valid name, or else lists the choices."""
    by_lower = {choice.lower(): choice for choice in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.6)
    if close:
        return f"Did you mean {by_lower[close[0]]!r}?"
    return f"Choose from: {', '.join(by_lower.values())}." if 0 < len(by_lower) <= 30 else ""


def indented(lines: Iterable[str]) -> str:
    """Returns a list to end a sentence with, each item on a line of its own."""
    return "".join(f"\n  {line[:400]}" for line in lines)
