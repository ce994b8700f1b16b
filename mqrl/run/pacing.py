"""How often a run asks its store. A directory costs nothing to ask, while S3 bills every request.

The figures here keep a small run on S3 under 2,000 requests an hour, as `benchmarks.s3_requests` counts.
Waiting longer loses nothing: Redis keeps the log until a checkpoint covers it, and passes orders on at once.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from mqrl.store import Store

if TYPE_CHECKING:  # status imports this module, and starts faster without pydantic
    from mqrl.config.settings import Config
    from mqrl.run.record import Record

T = TypeVar("T")

# On S3, the least time between two polls for each of these.
AWAITED_S = 5.0  # what a role is expecting: a champion, or the graphs that it asked for
COMMANDS_S = 30.0  # new settings, and orders that did not reach Redis
BACKGROUND_S = 60.0  # all else

CHECKPOINT_S = 60.0
CLEAN_UP_S = 300.0
EVALUATION_S = 180.0
QUEUE_BYTES = 512_000_000  # half of it brings a checkpoint forward, and a fast run fills 32 MB in seconds

_answers: WeakKeyDictionary[Store, dict[str, tuple[float, Any]]] = WeakKeyDictionary()  # with their expiry


def is_billed(store: Store) -> bool:
    return store.path is None


def paced(store: Store, usual_s: float, billed_s: float = BACKGROUND_S) -> float:
    """Returns the usual interval, or on S3 the longer of the two."""
    return max(usual_s, billed_s) if is_billed(store) else usual_s


def recently(store: Store, name: str, read: Callable[[], T]) -> T:
    """Returns what `read` does. On S3, the answer is cached under `name` for `COMMANDS_S`."""
    if not is_billed(store):
        return read()
    answers = _answers.setdefault(store, {})
    if name not in answers or time.monotonic() > answers[name][0]:
        answers[name] = time.monotonic() + COMMANDS_S, read()
    return answers[name][1]


def queue_bytes(store: Store, record: "Record") -> int:
    """Returns the queue's budget, which on S3 is larger unless `queue.max_mb` sets it."""
    if is_billed(store) and not record.config.queue.max_mb:
        return max(record.queue_bytes, QUEUE_BYTES)
    return record.queue_bytes


def evaluation_pause_s(store: Store, config: "Config") -> float:
    """Returns `eval.every_s`. On S3 its default is stretched, unless the run waits for the evaluator."""
    awaited = config.selfplay.enabled or (config.judged and config.stop.target_return is not None)
    if awaited or not is_billed(store) or config.eval.every_s != _default_pause_s(config):
        return config.eval.every_s
    return max(config.eval.every_s, EVALUATION_S)


def _default_pause_s(config: "Config") -> float:
    """Returns the `eval.every_s` that this run would have if the user had not set it."""
    from mqrl.algorithms import BUILT_IN, DEFAULT
    from mqrl.config.algo import ReplaySettings
    from mqrl.run.configure import load_config

    if config.plugin and config.plugin.replay:
        return float(ReplaySettings.defaults["eval"]["every_s"])
    # No preset is for the user's own files, so stand-ins spare finding and importing them.
    target = "own" if ".py:" in config.env.target else config.env.target
    name = config.algo.name if config.algo.name in BUILT_IN else DEFAULT
    return load_config(target, {"algo.name": name}).eval.every_s
