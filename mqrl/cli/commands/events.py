"""`mqrl events`: a local copy of the event files, for TensorBoard."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from shlex import quote
from typing import Annotated

from typer import Argument

from mqrl.cli import options as o
from mqrl.cli.files import user_path
from mqrl.cli.several_runs import Runs, open_runs
from mqrl.cli.terminal import answer
from mqrl.errors import BadInput
from mqrl.run.record import Record
from mqrl.run.stored.events import event_keys
from mqrl.store import Missing, Store, open_store
from mqrl.store.layout import RunStore

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.\d{10}")


def events(
    folder: Annotated[str, Argument(metavar="DIR", help="A local folder.", show_default=False)],
    run: Runs = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Copy the TensorBoard event files to a folder. Run it again to get what is new."""
    if "://" in folder or not folder.strip():
        raise BadInput("DIR is the local folder to copy to. The store to copy from goes in --store.")
    runs = open_runs(run, redis, store)
    copy = open_store(user_path(folder))
    copy.check()
    counts = [_mirror(objects, record, copy) for objects, record in runs]
    files, fetched = map(sum, zip(*counts, strict=True))
    text = (
        f"{folder} has {files:,} event files; {fetched:,} are new or changed. "
        f"See them with: tensorboard --logdir {quote(folder)}"
    )
    answer(text, {"folder": copy.url, "files": files, "fetched": fetched}, as_json=as_json)


def _mirror(objects: RunStore, record: Record, copy: Store) -> tuple[int, int]:
    """Copies to `RUN/ROLE/`. Returns how many files there are, and how many were new or had changed."""
    run, marker = objects.run, f"{objects.run}/run-id"
    sources = {f"{run}/{key.removeprefix(f'{run}/tensorboard/')}": key for key in event_keys(objects)}
    held = [key for key in copy.keys(run) if _EVENT_FILE.fullmatch(key.rpartition("/")[2])]
    if _read(copy, marker) not in (None, record.id.encode()):  # of an earlier run with the same name
        copy.delete(held)
        held = []
    copy.put(marker, record.id.encode())
    # A learner that restarts from a checkpoint rewrites the files from there on. Older ones are final.
    by_role = groupby(held, lambda key: key.rpartition("/")[0])
    final = {key for _, keys in by_role for key in list(keys)[: -record.config.checkpoint.keep]}

    def fetch(key: str) -> bool:
        data = _read(objects.store, sources[key])
        if data is None or data == _read(copy, key):
            return False
        copy.put(key, data)
        return True

    with ThreadPoolExecutor(8) as pool:
        return len(sources), sum(pool.map(fetch, [key for key in sources if key not in final]))


def _read(store: Store, key: str) -> bytes | None:
    with contextlib.suppress(Missing):
        return store.get(key)
    return None
