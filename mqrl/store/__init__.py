"""The object store: a directory or an S3 bucket, behind one interface."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from mqrl.errors import BadInput, Missing
from mqrl.store.backend import Store, is_key
from mqrl.store.directory import DirectoryStore

__all__ = ["Missing", "Store", "open_store"]

_FORMS = "Give a directory or s3://bucket/prefix."


def open_store(url: str | os.PathLike[str]) -> Store:
    """Returns the store at a path or at `s3://bucket/prefix`. It does no I/O; `Store.check` does."""
    # No message here repeats the value: a mistyped URL may hold a secret anywhere.
    text = os.fspath(url)
    if not text.strip():
        raise BadInput(f"The store is empty. {_FORMS}")
    parts = re.fullmatch(r"([a-z][a-z0-9+.-]*)://(.*)", text.strip(), re.IGNORECASE | re.DOTALL)
    if parts is None:
        if text.lower().startswith("s3:"):
            raise BadInput(f"The store's s3: needs two slashes after it. {_FORMS}")
        return _open_directory(text)

    scheme = parts[1].lower()
    host, _, rest = parts[2].partition("/")
    if scheme not in ("s3", "file"):
        raise BadInput(f"A store cannot be a {scheme}:// URL. {_FORMS} An endpoint goes in AWS_ENDPOINT_URL.")
    # A secret key may hold a slash, which leaves its "@" beyond the host.
    if "@" in host or (":" in host and "@" in rest):
        raise BadInput(
            "The store's URL holds credentials. Remove them, and set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY instead."
        )
    if scheme == "s3":
        return _open_s3(host, rest.strip("/"))
    if host.lower() not in ("", "localhost"):
        raise BadInput("A file:// store needs an absolute path on this machine, as in file:///data/runs.")
    return _open_directory("/" + unquote(rest))


def _open_directory(text: str) -> Store:
    if "\0" in text:
        raise BadInput(f"The store's path holds a NUL character. {_FORMS}")
    try:
        path = Path(text).expanduser()
    except RuntimeError:
        raise BadInput("The store's path starts with the ~ of an unknown user. Give the full path.") from None
    # Not resolve(), which reads the disk and names a mount differently from one machine to the next.
    return DirectoryStore(Path(os.path.normpath(path.absolute())))


def _open_s3(bucket: str, prefix: str) -> Store:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,254}", bucket):
        raise BadInput(
            "The store's URL has no valid bucket name. Write s3://bucket/prefix; a host and port go in "
            "AWS_ENDPOINT_URL."
        )
    if "?" in prefix:
        raise BadInput("The store's URL takes no ?options: endpoint and credentials come from AWS settings.")
    if prefix and not is_key(prefix):
        raise BadInput("The store's prefix must be plain folder names, as in s3://bucket/team/runs.")

    # Importing boto3 takes longer than most commands on a directory do.
    from mqrl.store.s3 import S3Store

    return S3Store(bucket, prefix)
