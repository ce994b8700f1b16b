"""Turns the Python objects in a call's settings into the names that a config holds.

A class or function that any process can import becomes its import path. Anything else is held in this
process, as `mqrl.config.objects` describes.
"""

import enum
import functools
import io
import linecache
import marshal
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from mqrl.config.fingerprint import Fingerprint, can_be_imported, is_in_its_module
from mqrl.config.objects import array_name, cached_again, hold, is_held, label_of, names_in, object_name
from mqrl.config.paths import expand_home
from mqrl.config.tables import Table, merge, nest, read_toml
from mqrl.errors import BadInput
from mqrl.run.demos.controller import require_callable

SPELT_OUT = 1000  # the most numbers of an array that a record holds

Key = tuple[str | int, ...]

_pickling = threading.Lock()  # cloudpickle has one list of the modules that it copies, for all threads


def named(target: Any, settings: Mapping[str, Any]) -> tuple[str, Table]:
    """Returns a call's target and its settings, with a name in the place of each object."""
    folders: list[str] = []
    target = _maker_name(target, "target", folders)
    if target.strip().lower().endswith(".toml"):
        env = read_toml(expand_home(target.strip())).get("env")
        own = env.get("target") if isinstance(env, dict) else None
        if isinstance(own, str) and (name := _id_name(own)) != own:
            settings = merge({"env": {"target": name}}, nest(settings))
    return target, named_settings(settings, folders)


def named_settings(settings: Mapping[str, Any], folders: list[str] | None = None) -> Table:
    """Returns settings with dotted keys as nested tables, with a name in the place of each object."""
    table: Table = _named(nest(settings), (), folders := folders or [])
    if folders and isinstance(given := table.get("import_dirs", []), list):
        table["import_dirs"] = [*given, *folders]
    return table


def recall(table: Table) -> None:
    """Looks in the script or notebook for the objects that a stored config names and this process lacks.

    An encoder or an algorithm is found by its name. A part of the task must also be unchanged.
    """
    of_task = set(names_in([table["env"], table["curriculum"], table["eval"]]))
    for name in names_in(table):
        found = None if is_held(name) else getattr(sys.modules["__main__"], label_of(name), None)
        if callable(found) and _hold(found, label_of(name)) != name and name not in of_task:
            hold(name, found, _pickled(found, Fingerprint(found), []))


def _named(value: Any, key: Key, folders: list[str]) -> Any:
    """Returns one setting, or a table or list of them, with names for objects."""
    is_argument = "kwargs" in key[:-1]  # which must arrive as the kind of mapping that it is
    is_table = type(value) is dict if is_argument else isinstance(value, Mapping)
    if is_table and all(isinstance(name, str) for name in value):
        return {name: _named(item, (*key, name), folders) for name, item in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [_named(item, (*key, n), folders) for n, item in enumerate(value)]
    match key:
        case ("env" | "eval", "kwargs", _, *_) | ("env", "wrappers", _, "kwargs", _, *_):
            return _argument_name(value)
        case ("curriculum", "stages", _, "kwargs", _, *_):
            return _argument_name(value)
        case ("env", "target"):
            return _maker_name(value, "target", folders)
        case ("env", "wrappers", _) | ("env", "wrappers", _, "name"):
            return _maker_name(value, "wrapper", folders)
        case ("env", "wrappers") if callable(value):
            return [_maker_name(value, "wrapper", folders)]
        case ("algo", "name"):
            return _maker_name(value, "algorithm", folders)
        case (*_, "network", "encoder"):
            return _maker_name(value, "encoder", folders)
        case ("start", "demos") if value is not None:
            return _maker_name(value, "controller", folders)
    return value


def _argument_name(value: Any) -> Any:
    """Returns what a config holds for an argument of the environment or of a wrapper."""
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray and value.ndim:
        is_plain = value.dtype.kind in "biuf" and value.itemsize <= 8 and 0 < value.size <= SPELT_OUT
        return array_name(value) if is_plain else _hold(value.copy(), "array")
    is_number = getattr(value, "ndim", None) == 0 and not isinstance(value, type)
    is_plain = value is None or is_number or isinstance(value, str | int | float | os.PathLike)
    if is_plain and not isinstance(value, enum.Enum):
        return value
    return _hold(value, _label(value))


def _maker_name(value: Any, kind: str, folders: list[str]) -> str:
    """Returns the name of a target, wrapper, algorithm or encoder. Notes the folder to import it from."""
    if isinstance(value, str | os.PathLike):
        return _id_name(os.fspath(value)) if kind == "target" else os.fspath(value)
    _refuse_instance(value, kind)
    has_a_name = isinstance(value, type | FunctionType) and is_in_its_module(value)
    if not (has_a_name and can_be_imported(value.__module__)):
        return _hold(value, _label(value))
    if kind == "wrapper" and value.__module__.rpartition(".")[0] == "gymnasium.wrappers":
        return str(value.__name__)
    file = Path(getattr(sys.modules[value.__module__], "__file__", None) or sys.prefix)
    if not file.is_relative_to(sys.prefix) and {"site-packages", "dist-packages"}.isdisjoint(file.parts):
        folders.append(str(file.parents[value.__module__.count(".") + (file.name == "__init__.py")]))
    return f"{value.__module__}:{value.__qualname__}"


def _refuse_instance(value: Any, kind: str) -> None:
    """Raises BadInput, with the line to write, unless the value is something that mqrl can call."""
    if kind == "controller":
        return require_callable(value)
    is_made = not isinstance(value, type) and any(
        hasattr(value, name) for name in ("step", "forward", "learn")
    )
    if callable(value) and not is_made:
        return None
    made = type(value).__name__
    if not is_made:
        raise BadInput(f"The {kind} is {value!r:.60}. Give a name, a class or a function.")
    env_id = getattr(getattr(value, "spec", None), "id", None)
    call = f'gym.make("{env_id}")' if env_id else f"{type(getattr(value, 'unwrapped', value)).__name__}(...)"
    fix = {
        "target": f"a function that makes one: mqrl.train(lambda: {call})",
        "wrapper": f"its class, or a function that wraps one: lambda env: {made}(env, ...)",
    }.get(kind, f"its class: {made}, without the brackets")
    raise BadInput(f"The {kind} is an instance of {made}, but each process makes its own. Pass {fix}")


def _label(value: Any) -> str:
    """Returns what to call an object. A lambda is called after the last class that it names."""
    while isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
        classes = [name for name in value.__code__.co_names if isinstance(value.__globals__.get(name), type)]
        return classes[-1] if classes else "lambda"
    return str(getattr(value, "__name__", type(value).__name__))


def _id_name(target: str) -> str:
    """Returns a target as it is, unless it is an id that only this process has registered."""
    if ":" in target or "gymnasium" not in sys.modules:
        return target
    from mqrl.envs.ids import full_id, own_registrations

    if not (registration := own_registrations().get(full_id(target.strip()))):
        return target
    # A label that is an identifier would be taken for a factory's.
    return _hold(registration, registration.id if "-" in registration.id else f"{registration.id}-id")


def _hold(value: Any, label: str) -> str:
    """Keeps an object as it is now, with the ids of this process that it may make, and returns its name."""
    found, registering = Fingerprint(value), []
    if "gymnasium" in sys.modules:
        from mqrl.envs.ids import own_registrations, register_again

        registering = [
            functools.partial(register_again, registration)
            for env_id, registration in own_registrations().items()
            # The code may name the id without its version, or build it from parts.
            if registration is not value
            and any(env_id[:end] in found.texts for end in range(3, len(env_id) + 1))
        ]
        found = Fingerprint([value, *registering]) if registering else found
    hold(name := object_name(found.digest, label), value, _pickled(value, found, registering))
    return name


def _pickled(value: Any, found: Fingerprint, preparations: list[Any]) -> bytes | BadInput:
    """Returns what a child gets, or the error to raise if a child turns out to need it."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        """Also copies two decorators of `functools`, and the code's file names, which tracebacks show."""

        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, CodeType):
                return marshal.loads, (marshal.dumps(obj),)
            if isinstance(obj, functools.cached_property):
                return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
            if isinstance(obj, functools._lru_cache_wrapper) and not can_be_imported(obj.__module__):
                return cached_again, (obj.__wrapped__, obj.cache_parameters())
            return super().reducer_override(obj)

    cells = {file: linecache.cache[file] for file in found.files & linecache.cache.keys()}
    cells = {file: entry for file, entry in cells.items() if len(entry) == 4 and entry[1] is None}
    copied = [sys.modules[name] for name, ok in found.modules.items() if not ok and name in sys.modules]
    with _pickling:
        copied = [m for m in copied if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
        for module in copied:
            cloudpickle.register_pickle_by_value(module)
        try:
            Pickler(stream := io.BytesIO()).dump((value, preparations, cells))
            return stream.getvalue()
        except Exception as error:
            return BadInput(
                f"{_label(value)} cannot be copied to the processes that train: {error}. It takes along the "
                "variables that it uses. Open connections, files and locks inside it, not around it."
            )
        finally:
            for module in copied:
                cloudpickle.unregister_pickle_by_value(module)
