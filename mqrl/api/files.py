"""The files that a user asks for, such as a video or an export."""

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from mqrl.errors import BadInput, MqrlError


@contextlib.contextmanager
def replacing(name: str, suffixes: Sequence[str]) -> Iterator[Path]:
    """Yields a draft file that replaces `name` if all goes well. A bad name is refused before any work."""
    file = user_path(name)
    if file.suffix.lower() not in suffixes:
        raise BadInput(f"The file's name must end in {' or '.join(suffixes)}, and {name!r} does not.")
    draft = file.with_name(f".{secrets.token_hex(6)}{file.suffix.lower()}")
    try:
        if file.is_dir():
            raise BadInput(f"{file} is a folder. Name a file.")
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except OSError as error:
        raise BadInput(f"Cannot write {file}: {error.strerror}. Choose another place.") from None
    try:
        yield draft
        draft.replace(file)
    except OSError as error:
        raise MqrlError(f"Cannot write {file}: {error.strerror or error}.") from None
    finally:
        draft.unlink(missing_ok=True)


def user_path(name: str) -> Path:
    """Returns the absolute path that the user means, with `~` expanded."""
    try:
        return Path(name).expanduser().absolute()
    except RuntimeError:
        raise BadInput(f"{name!r} starts with the ~ of an unknown user. Give the full path.") from None
