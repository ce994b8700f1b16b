"""The archive of a project's code that `--ship` stores with a run, and how a host unpacks it."""

import io
import logging
import tempfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from mqrl.config.imports import load_object
from mqrl.config.paths import importable
from mqrl.config.shipped import MAX_FILES, MAX_MB, Shipped
from mqrl.errors import BadInput, Corrupt, Missing, MqrlError
from mqrl.run.record import Record
from mqrl.store.layout import Bundle, RunStore

log = logging.getLogger(__name__)


def write_code(objects: RunStore, shipped: Shipped, archive: bytes) -> None:
    objects.write(_bundle(shipped), {"files": archive})


def remove_code_before(objects: RunStore, shipped: Shipped) -> None:
    """Removes the archives that are older than this one."""
    objects.remove(bundle for bundle in objects.bundles("code") if bundle.number < shipped.number)


def with_shipped_code(objects: RunStore, record: Record) -> Record:
    """Returns the record with its files in this host's copy of the shipped code, which it unpacks if need be.

    Whatever then imports one of the record's files runs code from the store.
    """
    if not (shipped := record.shipped):
        return record
    if not shipped.folder.is_dir():
        try:
            unpack(shipped, objects.read(_bundle(shipped), "files"))
        except (Missing, Corrupt) as error:
            raise MqrlError(
                f"The code that was shipped with the run {objects.run!r} cannot be used: "
                f"{str(error).rstrip('.')}. Ship it again with `mqrl init --ship DIR`."
            ) from None
        log.info("Unpacked the run's shipped code into %s.", shipped.folder)
    return record.unpacked()


def ready_to_play(objects: RunStore, record: Record) -> Record:
    """For a command that plays the environment: enters the shipped code, unless the project is here."""
    if (shipped := record.shipped) and not has_project(record):
        record = with_shipped_code(objects, record)
        shipped.enter()
    return record


def ready_to_act(objects: RunStore, record: Record, *, trusted: bool, option: str) -> Record:
    """For taking a policy home: uses the shipped code only if it is `trusted`, by the `option` so named."""
    if not record.shipped:
        return record
    table, plugin = {**record.config.table(), "env": {}, "start": {}}, record.config.plugin
    needed = table if plugin and plugin.acts else {**table, "algo": {}}
    if trusted:
        return with_shipped_code(objects, record)
    try:
        for name in {owner[key] for owner, key in importable(needed) if ":" in owner[key]}:
            load_object(name, record.config.import_dirs)
    except BadInput as error:
        raise BadInput(
            f"{error} The run has code that was shipped with it. If you trust all who can write to "
            f"{objects.store.url}, give {option} to run that."
        ) from None
    return record


def has_project(record: Record) -> bool:
    """Whether this host has the files that were shipped, in any version, where the record looks for them."""
    assert record.shipped
    files = (Path(file.path) for file in record.code or ())
    return any(file.is_relative_to(record.shipped.root) and file.is_file() for file in files)


def unpack(shipped: Shipped, archive: bytes) -> None:
    """Unpacks an archive into its mirror, which appears whole or not at all. Others may do so at once."""
    cache = shipped.mirror.parent
    try:
        cache.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=cache) as scratch:
            draft = Path(scratch, "mirror")
            _extract(archive, draft / shipped.folder.relative_to(shipped.mirror))
            try:
                draft.rename(shipped.mirror)
            except OSError:
                if not shipped.folder.is_dir():
                    raise
    except OSError as error:
        raise MqrlError(
            f"Cannot unpack the run's code into {shipped.mirror}: {error.strerror}. Set XDG_CACHE_HOME to a "
            "folder that this user can write to."
        ) from None


def _extract(archive: bytes, folder: Path) -> None:
    """Writes an archive's files under `folder`, once all are checked. zipfile never makes a link."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as opened:
            members = opened.infolist()
            # zipfile reads no more of a member than the size that it declares.
            if len(members) > MAX_FILES or sum(member.file_size for member in members) > MAX_MB * 1e6:
                raise Corrupt(f"its archive holds more than {MAX_MB} MB or {MAX_FILES:,} files")
            for name in (PurePosixPath(member.filename) for member in members):
                if name.is_absolute() or ".." in name.parts or not name.parts:
                    raise Corrupt(f"{str(name)!r:.200} in its archive leads outside the project's folder")
            folder.mkdir(parents=True)
            for member in members:
                file = Path(opened.extract(member, folder))
                if member.external_attr >> 16 & 0o100:
                    file.chmod(0o755)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise Corrupt(f"its archive is damaged ({error})") from None


def _bundle(shipped: Shipped) -> Bundle:
    return Bundle("code", shipped.number, 0, {"files": shipped.sha256})
