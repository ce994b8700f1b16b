"""Finds the charted keys of `info` that an environment never gives, or gives as no number."""

from collections.abc import Mapping
from typing import Any

from mqrl.checks.findings import Finding, ok, warning
from mqrl.config.settings import Config
from mqrl.envs.batch import finite_number, info_value
from mqrl.errors import nearest

MOST_NAMES = 1000  # that are kept to suggest, since an environment may make up new ones without end


class InfoSummary:
    """Looks at each step's `info`, and reports on the keys that the config charts."""

    def __init__(self, config: Config) -> None:
        env = config.env
        self._keys = list(dict.fromkeys([*env.info, *env.episode_metrics]))
        self._named = {*env.info, *env.episode_info, config.eval.metric_key}
        self._numbers: set[str] = set()
        self._misfits: dict[str, str] = {}  # the first value of each key that is no number
        self._names: set[str] = set()

    def add(self, info: Any) -> None:
        for key in self._keys:
            if finite_number(value := info_value(info, key)) is not None:
                self._numbers.add(key)
            elif value is not None and key not in self._misfits:
                self._misfits[key] = f"{value!r:.60}"
        self._note_names(info, "")

    def findings(self) -> list[Finding]:
        found = []
        for key in self._keys:
            if key in self._misfits:
                text = f"{key!r} was {self._misfits[key]}, which is no finite number, and is not charted."
                found.append(warning("info", f"{text} Give one number or a bool."))
            elif key in self._named and key not in self._numbers:
                hint = nearest(key, sorted(self._names)) if self._names else "No step gave any key."
                found.append(warning("info", f"{key!r} is charted, and never appeared in `info`. {hint}"))
        if sound := [key for key in self._keys if key in self._numbers and key not in self._misfits]:
            found.append(ok("info", f"charts {', '.join(sound)}"))
        return found

    def _note_names(self, info: Any, prefix: str) -> None:
        for name, value in info.items() if isinstance(info, Mapping) and prefix.count(".") < 4 else ():
            if len(self._names) < MOST_NAMES:
                self._names.add(f"{prefix}{name}")
                self._note_names(value, f"{prefix}{name}.")
