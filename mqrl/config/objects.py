"""The Python objects that a config names, where `mqrl.train` was given an object in place of an import path.

A config holds only a name, `<FINGERPRINT>:LABEL`. The object stays in the process that was given it, whose
supervisors hand it to their own children as a pickle. No pickle reaches Redis or the store, and none is ever
read from there. A small array needs no such help: its name, `<array DTYPE>:VALUES`, spells it out.
"""

import base64
import functools
import json
import linecache
import pickle
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mqrl.errors import BadInput

_OBJECT = re.compile(r"<[0-9a-f]{8}>:[\w/-]+")
_ARRAY = re.compile(r"<array (bool|(?:u?int|float)\d\d?)>:(\[.*\])")

_objects: dict[str, Any] = {}  # by name. A child unpickles each when it first needs it
_pickles: dict[str, str | BadInput] = {}  # in base64, or the reason why there is none


def is_object(name: object) -> bool:
    """Returns whether a setting's value is the name of an object."""
    return isinstance(name, str) and bool(_OBJECT.fullmatch(name))


def object_name(fingerprint: str, label: str) -> str:
    return f"<{fingerprint[:8]}>:" + re.sub(r"[^\w/-]+", "_", label)


def label_of(name: str) -> str:
    """Returns what an object's name or an import path calls the object."""
    return name.rpartition(":")[2]


def array_name(array: Any) -> str:
    return f"<array {array.dtype.name}>:{json.dumps(array.tolist())}"


def names_in(value: Any) -> Iterator[str]:
    """Yields the name of each object in nested tables and lists."""
    if is_object(value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from names_in(item)


def hold(name: str, value: Any, pickled: bytes | BadInput) -> None:
    """Keeps an object for as long as this process lives.

    The pickle holds the object, the functions to call before it is used, and its source for `linecache`.
    """
    _objects[name] = value
    _pickles[name] = base64.b64encode(pickled).decode() if isinstance(pickled, bytes) else pickled


def is_held(name: str) -> bool:
    return name in _pickles


def require_held(table: Any) -> None:
    """Raises BadInput unless this process has every object that a config's table, or a part of it, names."""
    if missing := next((name for name in names_in(table) if not is_held(name)), None):
        label = label_of(missing)
        raise BadInput(
            f"The run was given {label} as a Python object, which only the process that started it has, "
            "since mqrl stores no pickle.\n"
            "In Python, define the object again. To resume, pass it to mqrl.train with the same run=. "
            "To score the run, call mqrl.evaluate, which finds an unchanged class or function by its name, "
            'and takes any other in its settings, as in settings={"env.target": make}.\n'
            "For a command in a shell, or for another host, put the object in a file, and name that in its "
            "place once:\n  mqrl init my_env.py:make --run NAME\n"
            "An algorithm goes in --algo, and an encoder, wrapper or argument in --set. "
            "`mqrl eval --set env.target=my_env.py:make` plays the file, and leaves the run as it is."
        )


def pickles_for(table: Any) -> dict[str, str]:
    """Returns what a child needs of this process for the objects that a table names."""
    found = {}
    for name in filter(is_held, names_in(table)):
        if isinstance(pickled := _pickles[name], BadInput):
            raise pickled
        found[name] = pickled
    return found


def receive(pickles: Mapping[str, str]) -> None:
    """Takes what `pickles_for` returned in this process's parent."""
    _pickles.update(pickles)


def held_object(name: str) -> Any:
    """Returns the object of that name, or raises BadInput if this process was not given it."""
    if name not in _objects:
        require_held(name)
        value, preparations, sources = pickle.loads(base64.b64decode(str(_pickles[name])))
        linecache.cache.update(sources)  # so that a traceback shows the lines of a notebook's cell
        for prepare in preparations:
            prepare()
        _objects[name] = value
    return _objects[name]


def cached_again(function: Any, parameters: dict[str, Any]) -> Any:
    """Rebuilds a function of `functools.lru_cache` in a child."""
    return functools.lru_cache(**parameters)(function)


def objects_in_use() -> dict[str, Any]:
    return dict(_objects)


def with_objects(value: Any) -> Any:
    """Returns keyword arguments, or one of them, with each object and array in the place of its name."""
    if isinstance(value, dict):
        return {key: with_objects(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_objects(item) for item in value]
    if isinstance(value, str) and (array := _ARRAY.fullmatch(value)):
        import numpy as np  # the admin commands start without it

        return np.array(json.loads(array[2]), array[1])
    return held_object(value) if is_object(value) else value
