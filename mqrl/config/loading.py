"""Builds a config from its layers: defaults, then a preset or the stored config, the file, and `--set`."""

import fnmatch
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mqrl.config.agents import SELF_PLAY_DEFAULTS, PolicySettings, SelfPlaySettings
from mqrl.config.algorithms import BUILT_IN, AlgoSettings
from mqrl.config.imports import expand_home, load_object
from mqrl.config.learning import LearningSettings
from mqrl.config.parts import NetworkSettings, StopSettings
from mqrl.config.paths import anchor_paths, note_import_dirs
from mqrl.config.section import Settings
from mqrl.config.settings import ENCODERS, EXTERNAL, Config
from mqrl.config.spaces import with_spelt_infinities
from mqrl.config.tables import Table, differences, flatten, merge, nest, read_toml
from mqrl.config.validation import validate
from mqrl.errors import BadInput, nearest

PRESETS = Path(__file__).with_name("presets")

# The stored weights, or the meaning of the stored data, depend on these.
FIXED_FOR_A_RUN = (
    "env.target", "network.", "start.", "staleness.lockstep", "algo.name", "algo.optimizer",
    "algo.temperature", "algo.priority_exponent",
    "algo.prioritized", "algo.offline", "algo.dueling", "algo.noisy", "algo.atoms",
    "algo.value_range", "algo.critics", "algo.action_bounds", "algo.reward_scale",
    "algo.critic_sees", "algo.ensemble", "selfplay.enabled", "agents", "separate",
)  # fmt: skip

LOCAL_TO_A_HOST = (
    "import_dirs",
    *(
        f"collector.{key}"
        for key in ("backend", "vector", "step_timeout_s", "recycle_episodes", "recycle_mb")
    ),
)


def load_config(target: str, overrides: Mapping[str, Any], stored: Config | None = None) -> Config:
    """`overrides` has dotted keys. With `stored`, what is not mentioned stays as it was, limits aside."""
    target = target.strip()
    file = expand_home(target) if target.lower().endswith(".toml") else None
    given = merge(read_toml(file) if file else {"env": {"target": target}}, nest(overrides))
    stored = _declare_spaces(given, stored)
    _require_plain_values(given)
    folders = [*([file.parent.resolve()] if file else []), Path.cwd()]
    anchor_paths(given, folders)
    if given.get("env", {}).get("target", "") == "":
        if not file:
            raise BadInput(
                "TARGET is empty. Give a Gymnasium id, module:factory, file.py:factory or a .toml file."
            )
        # The likely cause is a misspelt or misplaced key, and that deserves its own message.
        validate(Config, merge(given, {"env": {"target": ""}}) | {"algo": AlgoSettings()})
        raise BadInput(
            f'{file} names no environment. Add a line like target = "CartPole-v1" under [env], '
            "or env.observation and env.action for an outside simulator."
        )

    name = _algorithm_name(given.get("algo", {}).get("name", stored.algo.name if stored else "ppo"))
    if stored:
        _refuse_changes(
            {"algo.name": f"{stored.algo.name!r} -> {name!r}"} if name != stored.algo.name else {}
        )
        table = merge({**stored.table(), "stop": {}}, given)
    else:
        table = merge(_preset(str(given["env"]["target"]), name), given)
    table = merge(table, {"algo": {"name": name}})
    note_import_dirs(table, folders)

    config = _validate(table, name)
    if stored:
        changed = differences(stored.table(), config.table())
        _refuse_changes(
            {k: text for k, text in changed.items() if of_any_policy(k).startswith(FIXED_FOR_A_RUN)}
        )
    return config


def of_any_policy(key: str) -> str:
    """`policies.NAME.algo.lr` as `algo.lr`."""
    return key.split(".", 2)[-1] if key.startswith("policies.") else key


def with_local_settings(config: Config, overrides: Mapping[str, Any]) -> Config:
    """One host's collectors may differ from the run in how they work, but not in what they make."""
    given = nest(overrides)
    _require_plain_values(given)
    table = merge(config.table(), given)
    local = validate(Config, {**table, "algo": validate(type(config.algo), table["algo"], "algo.")})
    changed = differences(config.table(), local.table())
    if listed := "".join(f"\n  {key}: {text}" for key, text in changed.items() if key not in LOCAL_TO_A_HOST):
        raise BadInput(
            f"This collector's settings differ from the run's (run -> here):{listed}\n"
            f"Only these may differ: {', '.join(LOCAL_TO_A_HOST)}."
        )
    return local


def algorithm_settings(name: str, import_dirs: list[str]) -> type[LearningSettings]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    settings = getattr(load_object(name, import_dirs), "Settings", None)
    if not (isinstance(settings, type) and issubclass(settings, AlgoSettings)):
        raise BadInput(
            f"{name} is not an algorithm. Subclass mqrl.Trainer, and mqrl.AlgoSettings as Settings."
        )
    return settings


def encoder_settings(name: str, import_dirs: list[str]) -> type[Settings]:
    settings = Settings if name in ENCODERS else getattr(load_object(name, import_dirs), "Settings", Settings)
    if not (isinstance(settings, type) and issubclass(settings, Settings)):
        raise BadInput(f"{name}.Settings should be a subclass of mqrl.Settings.")
    return settings


def require_python_environment(config: Config) -> None:
    if config.external:
        raise BadInput(
            "This run has no Python environment: its simulator plays through `mqrl gateway`. To score the "
            "policy, have the simulator open episodes with train = false."
        )


def _validate(table: Table, name: str) -> Config:
    import_dirs = table.get("import_dirs", [])
    settings = algorithm_settings(name, import_dirs)
    stop = validate(StopSettings, table.get("stop", {}), "stop.")
    algo = {key: _with_horizon(value, stop.steps) for key, value in table["algo"].items()}
    table = merge(settings.defaults, table)
    selfplay = validate(SelfPlaySettings, table.get("selfplay", {}), "selfplay.")
    table = merge(SELF_PLAY_DEFAULTS, table) if selfplay.enabled else table
    config = validate(Config, {**table, "algo": validate(settings, algo, "algo.")})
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
    """With the settings that it changes in their clean form."""
    given = {"algo": {key: _with_horizon(value, config.stop.steps) for key, value in policy.algo.items()}}
    table = merge({**config.table(), "policies": {}}, {**given, "network": policy.network})
    algo = validate(type(config.algo), table["algo"], f"{prefix}algo.")
    network = validate(NetworkSettings, table["network"], f"{prefix}network.")
    network = _checked_network(network, config.import_dirs, prefix)
    own = validate(Config, {**table, "algo": algo, "network": network}).table()
    changed = {part: {key: own[part][key] for key in getattr(policy, part)} for part in ("algo", "network")}
    return policy.model_copy(update=changed)


def _declare_spaces(given: Table, stored: Config | None) -> Config | None:
    """Spaces stand in for a target. Returns `stored` without those that are given anew, and not in part."""
    env = given.get("env")
    for key in ("observation", "action") if isinstance(env, dict) else ():
        if env and isinstance(env.get(key), dict):
            env[key] = with_spelt_infinities(env[key])
            env.setdefault("target", EXTERNAL)
            if stored and "kind" in env[key]:
                stored = stored.model_copy(update={"env": stored.env.model_copy(update={key: None})})
    return stored


def _with_horizon(value: Any, steps: int | None) -> Any:
    """A decay with no length of its own lasts for `--steps`. The length is stored, so a resume keeps it."""
    if isinstance(value, dict) and str(value.get("kind")).lower() in ("linear", "cosine"):
        return {"steps": steps, **value}
    return value


def _algorithm_name(name: Any) -> str:
    name = str(name).strip()
    if ":" in name:
        return name
    if name.lower() not in BUILT_IN:
        raise BadInput(f"There is no algorithm {name!r}. {nearest(name, BUILT_IN)}")
    return name.lower()


def _preset(target: str, algorithm: str) -> Table:
    """A preset file has `match` patterns, an `all` table, and one for each algorithm or group of them."""
    for file in sorted(PRESETS.glob("*.toml")):
        preset = read_toml(file)
        # A pattern for Gymnasium's ids must not catch a factory.
        patterns = [pattern for pattern in preset["match"] if (":" in pattern) == (":" in target)]
        if any(fnmatch.fnmatchcase(target.lower(), pattern.lower()) for pattern in patterns):
            tables = [table for names, table in preset.items() if algorithm in names.split("-")]
            return functools.reduce(merge, tables, preset.get("all", {}))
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
    for key, field in Config.model_fields.items():
        is_table = isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
        if is_table and not isinstance(given.get(key, {}), dict):
            example = {"env": "env.target", "algo": "algo.name"}.get(key, f"{key}.NAME")
            raise BadInput(f"{key} is a table of settings. Write {example} = {given[key]!r}.")


def _refuse_changes(changes: Mapping[str, str]) -> None:
    if changes:
        listed = "".join(f"\n  {key}: {text}" for key, text in changes.items())
        raise BadInput(f"These cannot change when a run resumes:{listed}\nUndo them, or pick another --run.")
