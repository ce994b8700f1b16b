"""Builds a config from its layers: defaults, then a preset or the stored config, the file, and `--set`."""

import copy
import fnmatch
import functools
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from mqrl.algorithms import AUTO, BUILT_IN, algorithm_of, built_in
from mqrl.algorithms.auto import choices_for
from mqrl.algorithms.interface import Fitted
from mqrl.config import validation
from mqrl.config.algo import AlgoSettings, LearningSettings, ReplaySettings
from mqrl.config.objects import is_object, label_of
from mqrl.config.paths import (
    anchor_paths,
    expand_home,
    importable,
    imports_anything,
    kind_of_demos,
    note_import_dirs,
    without_folder,
)
from mqrl.config.schedule import default_decays, with_decays, with_length
from mqrl.config.section import Settings, means_unset
from mqrl.config.sections import (
    SELF_PLAY_DEFAULTS,
    EnvSettings,
    NetworkSettings,
    PolicySettings,
    SelfPlaySettings,
    StopSettings,
)
from mqrl.config.settings import BEFORE_THE_SETTING, ENCODERS, EXTERNAL, Config, encoder_settings
from mqrl.config.spaces import with_spelt_infinities
from mqrl.config.tables import Table, differences, flatten, merge, nest, read_toml
from mqrl.errors import BadInput, NewerFormat, nearest

log = logging.getLogger(__name__)

PRESETS = Path(__file__).parents[1] / "config" / "presets"

NAME = "algo.name"
_SPACES = ("observation", "action")

# The stored weights, or the meaning of the stored data, depend on these.
FIXED_FOR_A_RUN = (
    "env.target", "network.", "start.", "staleness.lockstep", "algo.name", "plugin", "selfplay.enabled",
    "agents", "separate",
)  # fmt: skip

LOCAL_TO_A_HOST = (
    "import_dirs",
    *(
        f"collector.{key}"
        for key in ("backend", "vector", "step_timeout_s", "recycle_episodes", "recycle_mb")
    ),
)

OF_ONE_EVALUATION = (
    *(f"env.{key}" for key in ("kwargs", "target", "wrappers", "episode_info")),
    *(f"eval.{key}" for key in ("kwargs", "episodes", "max_episode_steps", "metric")),
    "collector.step_timeout_s",
    "import_dirs",
)


@dataclass(frozen=True)
class Given:
    """What a command says about a run's settings."""

    table: Table  # all of it, with absolute paths
    file: Table | None  # what its config file holds, if it has one
    typed: Table  # its options and `--set`
    folders: list[Path]  # in which its files are looked for
    fitted: Mapping[str, Fitted] = field(default_factory=dict)  # what mqrl has chosen so far for a new run
    inherited: Mapping[str, Fitted] = field(default_factory=dict)  # what its starting weights need

    @property
    def algorithm(self) -> str:
        """The algorithm that is named or has been chosen, or else `AUTO`."""
        name = _algorithm_name(self.table.get("algo", {}).get("name", AUTO))
        return str(self.fitted[NAME].value) if name == AUTO and NAME in self.fitted else name

    @property
    def choices(self) -> dict[str, Fitted]:
        """All that mqrl has chosen or inherited, by dotted key."""
        return {**self.fitted, **self.inherited}

    @property
    def is_open(self) -> bool:
        return self.algorithm == AUTO

    @property
    def learning_keys(self) -> list[str]:
        """The dotted keys of the settings that it gives in `[algo]` and `[network]`, also for a policy."""
        policies = self.table.get("policies")
        tables = [self.table, *(policies.values() if isinstance(policies, dict) else ())]
        return [
            f"{part}.{key}"
            for table in tables
            for part in ("algo", "network")
            if isinstance(table, dict) and isinstance(table.get(part), dict)
            for key in table[part]
        ]


def load_config(target: str, overrides: Mapping[str, Any], stored: Config | None = None) -> Config:
    """Builds a target's config. `overrides` has dotted keys.

    With `stored`, each setting that is not mentioned stays as it was, but for the limits in `[stop]`.
    Nothing is probed, so the algorithm and its defaults are those that hold before any facts are known.
    """
    kept = {**stored.table(), "stop": {}} if stored else None
    return build_config(read_given(target, overrides), stored, kept)


def read_given(target: str | None, overrides: Mapping[str, Any], file: Table | None = None) -> Given:
    """Reads a command's config file and options. With no `target`, they are for a stored run.

    `file` is what the config file holds, if that has been read already.
    """
    target = target and target.strip()
    path = expand_home(target) if target and target.lower().endswith(".toml") else None
    file, typed = read_toml(path) if path and file is None else file, nest(_plain(overrides))
    if file and file.pop("sweep", None) is not None:
        log.info("This leaves out the [sweep] table of %s, which is for `mqrl sweep`.", path)
    _drop_auto_hindsight(file or {}, typed)
    named = {} if target is None else {"env": {"target": target}}
    given = copy.deepcopy(merge(named if file is None else file, typed))
    _declare_spaces(given)
    _require_plain_values(given)
    folders = [*([path.parent.resolve()] if path else []), Path.cwd()]
    anchor_paths(given, folders)
    if target is not None and given.get("env", {}).get("target", "") == "":
        if not path:
            raise BadInput(
                "TARGET is empty. Give a Gymnasium id, module:factory, file.py:factory or a .toml file."
            )
        # The likely cause is a misspelt or misplaced key, and that deserves its own message.
        validate(Config, merge(given, {"env": {"target": ""}}) | {"algo": AlgoSettings()})
        raise BadInput(
            f'{path} names no environment. Add a line like target = "CartPole-v1" under [env], '
            "or env.observation and env.action for an outside simulator."
        )
    return Given(given, file, typed, folders)


def build_config(given: Given, stored: Config | None = None, kept: Table | None = None) -> Config:
    """Lays `given` over the preset or, for a stored run, over the part of its table that is `kept`."""
    if stored or not given.is_open:
        name = stored.algo.name if stored and given.is_open else given.algorithm
        return _build_under(name, given, stored, kept)
    refusals = []
    for name in choices_for(given.learning_keys):  # the first that takes the settings serves for the probe
        try:
            return _build_under(name, given, None, None)
        except BadInput as error:
            refusals.append(error)
    raise refusals[0]


def _build_under(name: str, given: Given, stored: Config | None, kept: Table | None) -> Config:
    if stored and kept:
        _refuse_changes({"algo": {"name": stored.algo.name}}, {"algo": {"name": name}})
        # A space that is given anew, and not in part, replaces the stored one.
        env = given.table.get("env", {})
        anew = {key: None for key in _SPACES if isinstance(env.get(key), dict) and "kind" in env[key]}
        table = merge(merge(kept, {"env": anew}), given.table)
        preset = None
    else:
        preset = _preset(str(given.table["env"]["target"]), name, given)
        table = merge(preset, given.table)
    table = merge(table, {"algo": {"name": name}})
    if not stored or imports_anything(given.table) or "import_dirs" in given.table:
        note_import_dirs(table, given.folders)

    config = _validate(table, name, preset)
    if stored:
        fixed = [f"algo.{key}" for key in algorithm_of(config).fixed_keys()]
        fixed += ["algo.hindsight"] if config.hindsight != stored.hindsight else []  # null is false too
        _refuse_changes(stored.table(), config.table(), *fixed)
    return config


def default_table(config: Config, given: Given | None = None) -> Table:
    """Returns what the defaults and the preset give a run of this environment and algorithm.

    With `given`, that includes the defaults that were fitted or inherited.
    """
    table = {**_defaults(Config), "env": _defaults(EnvSettings), "algo": _defaults(type(config.algo))}
    layers = [
        table,
        self_play_defaults(config.algo.name) if config.selfplay.enabled else {},
        _other_defaults(type(config.algo)),
    ]
    preset, settings = _preset(config.env.target, config.algo.name, given), type(config.algo)
    for name in default_decays(settings):
        del table["algo"][name]["steps"]
    table = functools.reduce(merge, [*layers, preset, {"algo": {"name": AUTO}}])
    return table | {"algo": with_decays(table["algo"], settings, preset.get("algo", {}), config.stop.steps)}


def self_play_defaults(algorithm: str) -> Table:
    return SELF_PLAY_DEFAULTS | (built_in(algorithm).self_play_defaults if algorithm in BUILT_IN else {})


def stored_config(table: Table) -> Config:
    """Reads a config that was validated before, without importing a user's algorithm.

    A stored table has every setting of its day, so later defaults and presets never reach it.
    """
    table, name = merge(BEFORE_THE_SETTING, table), table["algo"]["name"]
    if name in BUILT_IN:
        settings, before = built_in(name).Settings, built_in(name).before_the_setting
    elif ":" in name:
        from mqrl.algorithms.plugins import settings_without_the_file

        settings, before = settings_without_the_file(table.get("plugin")), {}
    else:
        raise _from_a_later_release(f"the algorithm {name!r}")
    try:
        return Config.model_validate({**table, "algo": settings.model_validate(before | table["algo"])})
    except ValidationError as error:
        problem, prefix = error.errors()[0], "" if error.title == Config.__name__ else "algo."
        setting = f"{prefix}{'.'.join(map(str, problem['loc']))} = {problem['input']!r:.80}"
        raise _from_a_later_release(setting if problem["loc"] else "a mix of settings") from None


def checked_config(table: Table) -> Config:
    """Applies the rules between a config's tables, the algorithm's own too. `algo` is validated already."""
    config = validate(Config, table)
    algorithm_of(config).check_config()
    return config


def validate(model: type[validation.Model], table: Table, prefix: str = "") -> validation.Model:
    return validation.validate(
        model, table, prefix, lambda: {name: built_in(name).Settings.model_fields for name in BUILT_IN}
    )


def of_any_policy(key: str) -> str:
    """Strips a key of its policy: `policies.NAME.algo.lr` becomes `algo.lr`."""
    return key.split(".", 2)[-1] if key.startswith("policies.") else key


def with_local_settings(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Applies one host's overrides. They may change how its collectors work, but not what they make."""
    given = nest(_plain(overrides))
    _require_plain_values(given)
    table = merge(config.table(), given)
    local = checked_config({**table, "algo": validate(type(config.algo), table["algo"], "algo.")})
    changed = differences(config.table(), local.table())
    if "collector.vector" in changed and local.collector.vector == "process":
        raise BadInput("collector.vector=process holds for a whole run. Give it to `mqrl init`.")
    if listed := "".join(f"\n  {key}: {text}" for key, text in changed.items() if key not in LOCAL_TO_A_HOST):
        raise BadInput(
            f"This collector's settings differ from the run's (run -> here):{listed}\n"
            f"Only these may differ: {', '.join(LOCAL_TO_A_HOST)}."
        )
    return local


def evaluation_settings(overrides: Mapping[str, Any]) -> Table:
    """Reads the settings that one evaluation is given, for `Config.evaluated`."""
    for key in flatten(nest(overrides)):
        if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in OF_ONE_EVALUATION)):
            raise BadInput(
                f"An evaluation cannot set {key[:80]}. An argument of the environment is env.kwargs.NAME, "
                f"and it also takes {', '.join(OF_ONE_EVALUATION[1:])}."
            )
    given = read_given(None, overrides)
    note_import_dirs(given.table, given.folders)
    return given.table


def _from_a_later_release(what: str) -> NewerFormat:
    return NewerFormat(f"The run has {what}, which this mqrl does not know. Upgrade mqrl.")


def _validate(table: Table, name: str, preset: Table | None) -> Config:
    """Validates a config's whole table. `preset` is that of a new run, and None for a stored one."""
    import_dirs = table.get("import_dirs", [])
    if name in BUILT_IN:
        settings, plugin = built_in(name).Settings, None
    else:
        from mqrl.algorithms.plugins import open_plugin

        settings, plugin = open_plugin(name, import_dirs)
    stop = validate(StopSettings, table.get("stop", {}), "stop.")
    algo, table = table["algo"], merge(_other_defaults(settings), table)
    selfplay = validate(SelfPlaySettings, table.get("selfplay", {}), "selfplay.")
    if selfplay.enabled:
        table = merge(self_play_defaults(name), table)
        algo = {**self_play_defaults(name).get("algo", {}), **algo}
    if preset is None:
        algo = {key: with_length(value, stop.steps) for key, value in algo.items()}
    else:
        algo = with_decays(algo, settings, preset.get("algo", {}), stop.steps)
    config = checked_config({**table, "algo": validate(settings, algo, "algo."), "plugin": plugin})
    config = config.model_copy(update={"network": _checked_network(config.network, import_dirs, "")})
    policies = {
        name: _checked_policy(config, policy, f"policies.{name}.") for name, policy in config.policies.items()
    }
    return config.model_copy(update={"policies": policies})


def _checked_network(network: NetworkSettings, import_dirs: list[str], prefix: str) -> NetworkSettings:
    encoder = network.encoder
    if ":" not in encoder and (encoder := encoder.strip().lower()) not in ENCODERS:
        raise BadInput(f"There is no encoder {network.encoder!r}. {nearest(encoder, ENCODERS)}")
    options = validate(encoder_settings(encoder, import_dirs), network.options, f"{prefix}network.options.")
    return network.model_copy(update={"encoder": encoder, "options": options.model_dump(mode="json")})


def _checked_policy(config: Config, policy: PolicySettings, prefix: str) -> PolicySettings:
    """Validates a policy's own settings, and returns it with them as they will be stored."""
    given = {"algo": {key: with_length(value, config.stop.steps) for key, value in policy.algo.items()}}
    table = merge({**config.table(), "policies": {}}, {**given, "network": policy.network})
    algo = validate(type(config.algo), table["algo"], f"{prefix}algo.")
    network = validate(NetworkSettings, table["network"], f"{prefix}network.")
    network = _checked_network(network, config.import_dirs, prefix)
    own = checked_config({**table, "algo": algo, "network": network}).table()
    changed = {part: {key: own[part][key] for key in getattr(policy, part)} for part in ("algo", "network")}
    return policy.model_copy(update=changed)


def _other_defaults(settings: type[LearningSettings]) -> Table:
    """Returns an algorithm's defaults for other tables. A replay's hold where a subclass gives no others."""
    return merge(ReplaySettings.defaults if issubclass(settings, ReplaySettings) else {}, settings.defaults)


def _defaults(model: type[Settings]) -> Table:
    optional = {name: field for name, field in model.model_fields.items() if not field.is_required()}
    values = {name: field.get_default(call_default_factory=True) for name, field in optional.items()}
    return dict(to_jsonable_python(values))


def _drop_auto_hindsight(*layers: Table) -> None:
    """Makes `hindsight = "auto"` the same as no line, so that it hides no choice and sways no other."""
    tables = [own for layer in layers if isinstance(own := layer.get("algo"), dict) and "hindsight" in own]
    if tables and (tables[-1]["hindsight"] is None or means_unset(tables[-1]["hindsight"])):
        for own in tables:
            del own["hindsight"]


def _declare_spaces(given: Table) -> None:
    """Gives the target `external` to a config that declares its spaces and names no environment."""
    env = given.get("env")
    for key in _SPACES if isinstance(env, dict) else ():
        if env and isinstance(env.get(key), dict):
            env[key] = with_spelt_infinities(env[key])
            env.setdefault("target", EXTERNAL)


def _plain(value: Any) -> Any:
    """Turns NumPy's and torch's numbers and arrays, tuples and paths into values that TOML has."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "dtype") and hasattr(value, "tolist") and not getattr(value, "ndim", 0):
        item = value.tolist()
        # By way of its text, so that float32's 0.001 does not become 0.0010000000474974513.
        return float(str(value)) if isinstance(item, float) and isinstance(value, Real) else item
    if isinstance(value, list | tuple) or (hasattr(value, "dtype") and hasattr(value, "tolist")):
        return [_plain(item) for item in value]
    return value


def _algorithm_name(name: Any) -> str:
    name = str(name).strip()
    if ":" in name:
        return name
    if name.lower() not in (names := [*BUILT_IN, AUTO]):
        raise BadInput(f"There is no algorithm {name!r}. {nearest(name, names)}")
    return name.lower()


def has_preset(target: str) -> bool:
    return bool(_preset_file(target))


def _preset(target: str, algorithm: str, given: Given | None) -> Table:
    """Returns the preset of a target, over the defaults that were fitted and under those inherited."""
    preset = _preset_file(target)
    tables = [table for names, table in preset.items() if algorithm in names.split("-")]
    below, above = (
        nest(_plain({key: own.value for key, own in choices.items()}))
        for choices in ((given.fitted, given.inherited) if given else ({}, {}))
    )
    return functools.reduce(merge, [preset.get("all", {}), *tables, above], below)


def _preset_file(target: str) -> Table:
    """Returns a target's file: its `match` patterns, `all`, and a table for each group of algorithms."""
    for file in sorted(PRESETS.glob("*.toml")):
        preset = read_toml(file)
        # A pattern for Gymnasium's ids must not catch a factory.
        patterns = [pattern for pattern in preset["match"] if (":" in pattern) == (":" in target)]
        if any(fnmatch.fnmatchcase(target.lower(), pattern.lower()) for pattern in patterns):
            return preset
    return {}


def _require_plain_values(given: Table) -> None:
    for key, value in flatten(given).items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise BadInput(
                f"{key} = {value!r} cannot be stored. Use finite numbers, strings, lists and tables."
            ) from None
    folders = given.get("import_dirs", [])
    if not (isinstance(folders, list) and all(isinstance(folder, str) for folder in folders)):
        raise BadInput(f'import_dirs = {folders!r}: should be a list of folders, such as ["src"].')
    for key, own in Config.model_fields.items():
        is_table = isinstance(own.annotation, type) and issubclass(own.annotation, Settings)
        if is_table and not isinstance(given.get(key, {}), dict):
            example = {"env": "env.target", "algo": "algo.name"}.get(key, f"{key}.NAME")
            raise BadInput(f"{key} is a table of settings. Write {example} = {given[key]!r}.")


def _refuse_changes(old: Table, new: Table, *fixed: str) -> None:
    """Refuses a change of a fixed setting. A file or a store may have moved, as projects do."""
    old, new = copy.deepcopy(old), copy.deepcopy(new)
    for owner, key in (*importable(old), *importable(new)):
        owner[key] = without_folder(owner[key])
    for start in (table.get("start", {}) for table in (old, new)):
        start |= {"demos": Path(start["demos"]).name} if kind_of_demos(start.get("demos")) == "npz" else {}
    before, after = flatten(old), flatten(new)

    def replaces_an_object(key: str) -> bool:
        """Whether an object is given again, or its file is. The spaces tell if an environment is another."""
        given = str(after.get(key))
        is_same = key == "env.target" or label_of(given) == label_of(str(before.get(key)))
        return is_object(before.get(key)) and ":" in given and is_same

    if listed := "".join(
        f"\n  {key}: {text}"
        for key, text in differences(old, new).items()
        if (plain := of_any_policy(key)) in fixed
        or (plain.startswith(FIXED_FOR_A_RUN) and plain != "start.store" and not replaces_an_object(key))
    ):
        fix = "Undo them, or start another run."
        raise BadInput(f"These cannot change once a run is recorded:{listed}\n{fix}")
