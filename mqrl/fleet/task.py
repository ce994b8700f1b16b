"""A run's task: what the probe finds out about its environment, and which of the user's files it imports.

The environment's settings and the hashes of those files are the task's identity.
"""

import contextlib
import importlib.util
import logging
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mqrl.config.imports import SourceFile, read_source, source_hash
from mqrl.config.paths import entry_files, file_of, importable, without_folder
from mqrl.config.settings import Config
from mqrl.config.tables import differences
from mqrl.errors import BadInput, MqrlError, indented
from mqrl.fleet import hindsight
from mqrl.fleet.copies import CHOSEN, arranged, why_processes, with_collector
from mqrl.fleet.supervisor import Supervisor
from mqrl.gateway.protocol import external_spec
from mqrl.run.record import Record
from mqrl.training.host import usable_cores
from mqrl.wire.spaces import EnvSpec

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_NOT_THE_USERS = {"site-packages", "dist-packages", "sitecustomize.py", "usercustomize.py"}

KEPT_EDITS = 8  # per file, since `mqrl init` may record an edit some time before the roles restart


class Probed(NamedTuple):
    """The config with the probe's choices in it, and what the probe found."""

    config: Config
    spec: EnvSpec
    weights: int
    imported: list[str] | None  # the files of the modules that the probe had at its end; None if none ran


def with_environment(
    config: Config,
    stored: Record | None,
    supervisor: Supervisor,
    *,
    code_changed: bool = False,
    found: dict[str, Any] | None = None,
    given: Collection[str] = (),
) -> Probed:
    """Probes the environment, and puts what follows from the answer into the config.

    A stored run is probed again only if its environment's settings or its code have changed. `found` is
    the answer of a probe that has run already. `given` names the user's own settings of `[collector]`.
    """
    if config.external:
        return Probed(config, external_spec(config), 0, None)
    if config.staleness.lockstep and config.collector.count is None:  # all hosts must have the same slots
        config = with_collector(config, count=max(usable_cores() - 1, 1))
    asked = _as_asked(config, stored, given) if stored else config
    if (
        stored
        and not code_changed
        and _what_is_probed(asked) == _what_is_probed(_as_asked(stored.config, stored))
    ):
        # No copy starts beside a live run's.
        return Probed(
            *_with_copies(asked, stored.spec, stored.spec.probed or {}, given), stored.weights, None
        )
    config, found = (
        asked,
        found or supervisor.ask("probe", {"config": asked.table(), "goals": asked.hindsight}),
    )
    hindsight.confirm(config, found)
    if stored and stored.code is None and not found.get("proven"):
        # A run that was recorded without a probe goes on as it was, unless that is seen to be wrong.
        found |= {"apart": None, "usual_step_s": None}
    config, spec = with_choices(config, found, given)
    if found["unfit"] and (1 - found["unfit_share"]) ** config.segment_size < 1e-3:
        raise MqrlError(f"The environment's steps cannot be learned from. {found['unfit']}")
    if line := _choices(config, spec, found):
        log.info("%s", line)
    for fault in found["faults"]:
        log.warning("The environment gave a value outside its space. %s", fault)
    return Probed(config, spec, found["weights"], found["imported"])


def check_variants(
    config: Config, spec: EnvSpec, supervisor: Supervisor, slot: int = 0, *, the_task_too: bool = False
) -> list[str]:
    """Makes each earlier stage and the variant in `eval.kwargs` once, and raises unless the policy fits them.

    Returns the names of those that it tried.
    """
    if config.curriculum.stages and spec.game:
        raise BadInput("A game of OpenSpiel's can have no curriculum. Use --set selfplay.enabled=true.")
    variants = {f"stage {n + 1}'s kwargs": config.at_stage(n) for n in range(config.curriculum.last)}
    variants |= {"env.kwargs": config.at_stage()} if the_task_too else {}
    variants |= {"eval.kwargs": config.evaluated()} if config.eval.kwargs else {}
    if not variants:
        return []
    each = [own.env.kwargs for own in variants.values()]
    request = {"config": config.at_stage().table(), "slot": slot, "variants": each}
    headline = f"The environment could not be started with {', '.join(variants):.200}."
    for name, found in zip(variants, supervisor.ask("variants", request, headline), strict=False):
        if isinstance(found, str):
            raise BadInput(f"With {name}: {found}")
        if changes := spec.differences(EnvSpec.from_json(found)):
            raise BadInput(
                f"With {name} the spaces change, so the policy could not play it:{indented(changes)}\n"
                "Give all variants the same spaces."
            )
    return list(variants)


def with_choices(
    config: Config, found: dict[str, Any], given: Collection[str] = ()
) -> tuple[Config, EnvSpec]:
    """Applies the probe's answer. The spec records what it measured, and why copies are kept apart."""
    spec, why, probed = EnvSpec.from_json(found["spaces"]), why_processes(found), {}
    if found["steps"] or why:
        probed = {"steps": found["steps"], "step_s": found["step_s"][0], "step_cpu_s": found["step_s"][1]}
        probed |= {key: found[key] for key in ("load", "fit_in_memory", "takes_index") if key in found}
        probed["apart"] = why
    probed |= {key: True for key in ("fixes_envs", "debug") if found.get(key)}
    if config.collector.vector == "process" and (found["vectorized"] or spec.game):
        config = with_collector(config, vector="auto")  # those are stepped in a way of their own
    return _with_copies(with_collector(config, envs=found["envs"]), spec, probed, given)


def _with_copies(
    asked: Config, spec: EnvSpec, probed: dict[str, Any], given: Collection[str]
) -> tuple[Config, EnvSpec]:
    """Arranges the copies, and notes in the spec which settings that has replaced."""
    config, probed = arranged(asked, probed, given), {k: v for k, v in probed.items() if k != "instead_of"}
    probed |= {"instead_of": asked.collector.model_dump(include=set(CHOSEN))} if config != asked else {}
    return config, replace(spec, probed=probed or None)


def _as_asked(config: Config, stored: Record, given: Collection[str] = ()) -> Config:
    """Returns the config without an earlier probe's choices, which a mended environment may not need."""
    before = (stored.spec.probed or {}).get("instead_of", {})
    untouched = {key for key, value in config.collector if value == getattr(stored.config.collector, key)}
    return with_collector(config, **{key: before[key] for key in before.keys() & untouched - {*given}})


def _choices(config: Config, spec: EnvSpec, found: dict[str, Any]) -> str | None:
    """Returns one log line about what the probe found, or None if there is nothing to say."""
    specs, said = list(spec.agents.values()) or [spec], []
    if found["steps"]:
        said.append(f"a step takes {1000 * found['step_s'][0]:.3g} ms")
        said += [f"masks come from {source}" for source in {s.mask_source for s in specs if s.mask_in}]
    if left_out := list(dict.fromkeys(part for own in specs for part in own.left_out)):
        said.append(f"left out, as no network can take it: {', '.join(left_out):.400}")
    if config.collector.vector == "process" and (why := (spec.probed or {}).get("apart")):
        said.append(f"each copy gets a process of its own, as {why}")
    elif any(finding["name"] == "copies" for finding in found["findings"]):
        said.append("copies can share a process")
    return f"Probed the environment: {'; '.join(said)}." if said else None


def _what_is_probed(config: Config) -> object:
    """Returns the settings that the probe's answer depends on."""
    return config.env, config.curriculum, config.collector.envs, config.collector.vector


def imports_code(config: Config) -> bool:
    """Whether the environment or one of its wrappers is named by an import path."""
    return any(":" in name for name in (config.env.target, *(w.name for w in config.env.wrappers)))


def environment_code(config: Config, imported: Iterable[str]) -> list[SourceFile]:
    """Hashes the user's own among the files that the probe imported: no library, Python or mqrl itself."""
    if not imports_code(config):
        return []
    libraries = (Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("platstdlib")), _PACKAGE)
    libraries_as_text = tuple(f"{folder}/" for path in libraries for folder in (path, path.resolve()))
    own = {
        Path(file).resolve()
        for file in imported
        if file.startswith("/")
        and not file.startswith(libraries_as_text)
        and _NOT_THE_USERS.isdisjoint(file.split("/"))
    }
    return _hashed(config, sorted(own), of_task=True)


def training_code(config: Config, known: Iterable[SourceFile]) -> list[SourceFile]:
    """Hashes the files of the user's algorithm and encoders. They are no part of the task."""
    table, paths = {**config.table(), "env": {}}, {file.path for file in known}
    return _hashed(config, [f for f in entry_files(table) if str(f) not in paths], of_task=False)


def edited_files(record: Record) -> list[SourceFile]:
    """Returns the files of the task that this host lacks, or has in another version."""
    return [
        file
        for file in record.task_code
        if (data := read_source(file.path)) is None or source_hash(data) != file.sha256
    ]


def imports_another_copy(record: Record) -> bool:
    """Whether Python would now find one of the task's modules elsewhere, as after a change of PYTHONPATH."""
    for file in record.task_code:
        with contextlib.suppress(ValueError):  # a module that this process has made by hand
            spec = importlib.util.find_spec(file.module.partition(".")[0]) if file.module else None
            folders = (spec.submodule_search_locations or [spec.origin or "/"]) if spec else ["/"]
            if not any(Path(file.path).is_relative_to(Path(folder).resolve()) for folder in folders):
                return True
    return False


def task_changes(before: Record, after: Record) -> list[str]:
    """Describes each difference between two tasks. A record that has no hashes yet adopts the new ones."""
    changes = [f"{key}: {text}" for key, text in differences(_settings(before), _settings(after)).items()]
    if before.code is None or after.code is None:
        return changes
    old, new = ({(file.name, file.sha256) for file in record.task_code} for record in (before, after))
    edits = {name for name, _ in old - new} & {name for name, _ in new - old}
    changes += [f"{name} was edited" for name in sorted(edits)]
    # Which files an environment imports can vary by chance, so only one that no longer exists is a change.
    still = {name for name, _ in new}
    gone = [file.name for file in before.task_code if file.name not in still and not Path(file.path).exists()]
    return changes + [f"{name} is gone" for name in gone]


def _settings(record: Record) -> dict[str, Any]:
    """Returns the settings that are part of the task, without the folders that a move would change."""
    env = record.config.env
    wrappers = [{**wrapper.model_dump(), "name": without_folder(wrapper.name)} for wrapper in env.wrappers]
    scored = record.config.eval
    kind = env.episode_metrics.get(scored.metric_key)  # scores under two metrics cannot be compared either
    return {
        "env": {"target": without_folder(env.target), "kwargs": env.kwargs, "wrappers": wrappers},
        "curriculum": record.config.curriculum.model_dump(),
        "eval": {"kwargs": scored.kwargs, "metric": f"{scored.metric} ({kind})" if kind else scored.metric},
    }


def _hashed(config: Config, files: Iterable[Path], *, of_task: bool) -> list[SourceFile]:
    named = {file for owner, key in importable(config.table()) if (file := file_of(owner[key]))}
    folders = (*config.import_dirs, *(Path(file).parent for file in named), *sys.path)
    roots = {Path(folder).resolve() for folder in folders if isinstance(folder, str | Path)}
    return [
        SourceFile(
            str(file), None if str(file) in named else _module(file, roots), source_hash(data), of_task
        )
        for file in files
        if (data := read_source(file)) is not None
    ]


def _module(file: Path, roots: set[Path]) -> str:
    """Returns a file's module name: its path from the nearest import folder that is no package."""
    outside = [folder for folder in file.parents if not (folder / "__init__.py").exists()]
    root = next((folder for folder in outside if folder in roots), outside[0])
    if root not in roots and file.parent in roots:
        root = file.parent
    *packages, name = file.relative_to(root).parts
    return ".".join(packages if name == "__init__.py" else [*packages, name.partition(".")[0]])


class HeldSources:
    """The user's files as a supervisor has seen them, so that an edit reaches no worker that it restarts."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}  # by hash, with a character for each byte
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self._edits = defaultdict[str, deque[str]](lambda: deque(maxlen=KEPT_EDITS))

    def refresh(self, files: Sequence[SourceFile]) -> None:
        """Reads the files that have changed on disk. A version that `files` names is never dropped."""
        for file in files:
            changed = file.path.endswith(".py") and self._has_changed(file.path)
            if changed and (data := read_source(file.path)) is not None:
                self._edits[file.path].append(digest := source_hash(data))
                self.texts[digest] = data.decode("latin-1")
        wanted = {file.sha256 for file in files}.union(*self._edits.values())
        for digest in self.texts.keys() - wanted:
            del self.texts[digest]

    def _has_changed(self, path: str) -> bool:
        try:
            status = Path(path).stat()
        except OSError:
            return False
        before, self._stamps[path] = (
            self._stamps.get(path),
            (status.st_ctime_ns, status.st_size, status.st_ino),
        )
        return before != self._stamps[path]
