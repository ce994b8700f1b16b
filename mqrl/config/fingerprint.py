"""Hashes a Python object by its code and data, so that a run can tell whether it is given the same one again.

A pickle would not do: it differs with file names, line numbers, memory addresses and the order of sets.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_GENERATORS = ("random.Random", "random.SystemRandom", "numpy.random.mtrand.RandomState")


class Fingerprint:
    """The hash of an object and of all that it refers to, with what was met on the way.

    What another process can import counts by its name alone, since the record has the hashes of those files.
    """

    def __init__(self, value: Any) -> None:
        self.texts: set[str] = set()
        self.files: set[str] = set()  # in which its code was written
        self.modules: dict[str, bool] = {}  # those that it comes from, and whether each can be imported
        self._seen: dict[int, tuple[str, Any]] = {}  # holds each value, so that its id is not used again
        self.digest = self._hash([value])

    def _hash(self, value: Any) -> str:
        if type(value) is str:
            self.texts.add(value)
        if value is None or type(value) in (str, int, float, bool):
            return repr(value)
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        # A generator's state is no part of a task, but a seed that it still knows is.
        if (kind := f"{type(value).__module__}.{type(value).__name__}") in _GENERATORS:
            return repr(None)  # which is what a space has until its first sample
        if kind == "numpy.random._generator.Generator":
            seed = getattr(value.bit_generator.seed_seq, "entropy", None)
            return repr(None if isinstance(seed, int) and seed >> 64 else seed)  # a long one is the system's
        if id(value) not in self._seen:
            self._seen[id(value)] = "a cycle", value
            try:
                parts = [self._hash(part) for part in self._parts(value)]
            except Exception:  # such as a socket, or an empty cell
                parts = []
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
            self._seen[id(value)] = self._hash(repr([type(value).__name__, parts]).encode()), value
        return self._seen[id(value)][0]

    def _parts(self, value: Any) -> Any:
        """Returns the values that an object is made of."""
        if type(value) in (list, tuple, set, frozenset):
            return value
        if type(value) is dict:
            return value.items()
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, CodeType):
            self.files.add(value.co_filename)
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, CellType):
            return [value.cell_contents]
        if isinstance(value, type | FunctionType) and self._is_imported(value):
            return value.__module__, value.__qualname__
        if isinstance(value, FunctionType):
            used = {name: value.__globals__.get(name) for name in _globals_in(value.__code__)}
            return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, used
        if isinstance(value, type):
            # Python and libraries keep notes under dunder names, and add to them as the class is used.
            own = {k: v for k, v in vars(value).items() if k[:2] != "__" or isinstance(v, FunctionType)}
            return value.__name__, value.__bases__, dict(sorted(own.items()))
        if isinstance(value, property):
            return value.fget, value.fset
        if hasattr(value, "__wrapped__"):  # a static method, or a function that is cached or compiled
            return [value.__wrapped__]
        if hasattr(value, "detach") and hasattr(value, "numpy"):  # a tensor's pickle holds its address
            return [value.detach().cpu().numpy()]
        reduced = value.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _is_imported(self, value: type | FunctionType) -> bool:
        if value.__module__ not in self.modules:
            self.modules[value.__module__] = can_be_imported(value.__module__)
        return self.modules[value.__module__] and is_in_its_module(value)


def can_be_imported(module: str) -> bool:
    """Returns whether a child with this process's `sys.path` could import the module, and start no run."""
    package, spec = str(module).partition(".")[0], getattr(sys.modules.get(module), "__spec__", None)
    # A module that is still being imported is the one that is calling mqrl.
    if package == "__main__" or package not in sys.modules or getattr(spec, "_initializing", False):
        return False
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def is_in_its_module(value: type | FunctionType) -> bool:
    """Returns whether a class's or a function's own name leads to it."""
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _globals_in(code: CodeType) -> Iterator[str]:
    """Yields the name of each global variable that the code reads."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_in(inner)
