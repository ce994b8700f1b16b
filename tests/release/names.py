"""The public names that can be read from the code: Python's, the commands', the settings' and operators'."""

import inspect
import re
import types
import typing

import typer
from pydantic import BaseModel

import mqrl
from mqrl.api.training import TARGET_MISSED
from mqrl.cli.app import make_app
from mqrl.config import spaces
from mqrl.config.schedule import Schedule
from mqrl.config.settings import ENCODERS, Config
from mqrl.run.reports import metrics
from mqrl.sweeps.file import Dimension, SweepSettings
from mqrl.training.on_policy import Evaluation
from tests.support.parts import SETTINGS as BUILT_IN
from tests.support.shell import CHECKOUT

# These have other members, which are mqrl's own. All of any other class is public.
FOR_EXTENSIONS = {
    "Trainer": "Settings learn evaluate value_loss descend settings network steps rng",
    "OffPolicyTrainer": "Settings Network learn network target value_loss descend exploration keep_values "
    "settings steps rng check_spaces network_settings",
    "BoundedPolicy": "add_heads features new_encoder policy greedy action_vector action_size width settings",
    "Transitions": "obs next_obs mask next_mask discrete continuous reward discount weight",
    "OffPolicyAlgorithm": "Settings Actor trainer_class outputs check_spaces network_settings settings",
    "OffPolicyActor": "choose exploration settings rng",
    "Batch": "reward terminated truncated logp valid mean standardize discount continues split",
}
PRIVATE_VARIABLES = {"MQRL_FAMILY"}  # from a supervisor to its children


def python():
    found = {"the result of mqrl.Trainer.evaluate": [f"{n}@{at}" for at, n in enumerate(Evaluation._fields)]}
    for name in mqrl.__all__:
        thing = getattr(mqrl, name)
        found |= _class(name, thing) if inspect.isclass(thing) else _function(f"mqrl.{name}", thing)
    return found | _function("mqrl.Client", mqrl.Client.__init__)


def commands():
    found = _commands("mqrl", typer.main.get_command(make_app()))
    statuses = {"failed": mqrl.MqrlError.exit_status, "bad-input": mqrl.BadInput.exit_status}
    statuses["target-missed"] = TARGET_MISSED
    sources = [file for folder in ("mqrl", "workers") for file in (CHECKOUT / folder).rglob("*.py")]
    variables = {name for file in sources for name in re.findall(r'"(MQRL_\w+)"', file.read_text())}
    return found | {
        "exit statuses": [f"{meaning}={status}" for meaning, status in statuses.items()],
        "environment variables": variables - PRIVATE_VARIABLES,
        "entry files": [f"workers/{file.name}" for file in (CHECKOUT / "workers").glob("*.py")],
    }


def settings():
    found = _tables("", Config)
    found |= {f"[algo] of {name}": _keys(table) for name, table in BUILT_IN.items()}
    found |= {f"a space of the kind {kind}": _keys(table) for kind, table in spaces.KINDS.items()}
    found |= {"[sweep]": _keys(SweepSettings), "a dimension of sweep.space": _keys(Dimension)}
    return found | {"a schedule": _keys(Schedule), "network.encoder": ENCODERS}


def metric_names():
    labelled = (metrics.OF_A_SUPERVISOR | metrics.OF_A_RUN).items()
    return {
        "metrics": [f"{name}{{{label}}}" if label else name for name, (label, _) in labelled],
        "the label role": metrics.ROLES,
        "the label state": metrics.STATES,
        "the label bottleneck": metrics.BOTTLENECKS,
    }


def _class(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("mqrl.")]
    members = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    if issubclass(kind, BaseModel):
        members = {*kind.model_fields, *kind.__class_vars__ & {"defaults"}}  # the others are private
    for base in own:  # what its methods set
        targets = re.findall(r"^ *(self\.[\w., ]+)(?::.*?)? = ", inspect.getsource(base), re.MULTILINE)
        members |= set(re.findall(r"self\.(\w+)", " ".join(targets)))
    members = {member for member in members if member[0] != "_" or member in ("__enter__", "__exit__")}
    if name in FOR_EXTENSIONS:
        members &= set(FOR_EXTENSIONS[name].split())
    parents = [
        f"({base.__name__})"
        for base in kind.__mro__[1:]
        if base.__name__ in (*mqrl.__all__, "Exception", "BaseModel")
    ]
    methods = {m for m in members if m[0] != "_" and inspect.isfunction(getattr(kind, m, None))}
    found = {f"class mqrl.{name}": [*parents, *members - methods]}
    for method in methods:
        found |= _function(f"mqrl.{name}.{method}", getattr(kind, method))
    return found


def _function(name, function):
    """What a call must give is in the heading, so that one more of it is a break. `@` is a position."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required, optional = [], []
    for at, p in enumerate(parameters):
        by_keyword = p.kind is p.KEYWORD_ONLY
        if p.default is p.empty:
            required.append(f"{p.name}=" if by_keyword else p.name)
        else:
            optional.append(f"{p.name}{'' if by_keyword else f'@{at}'}={p.default!r}")
    return {f"{name}({', '.join(required)})": optional}


def _commands(name, command):
    """`=` follows an option that takes a value, and `...` whatever can be repeated."""
    required, parts = [], []
    for p in command.params:
        many = "..." if p.multiple or p.nargs == -1 else ""
        if p.param_type_name == "argument":
            (required if p.required else parts).append(p.metavar or p.name.upper())
        else:
            words = [f"{word}{'' if p.is_flag else '='}{many}" for word in (*p.opts, *p.secondary_opts)]
            (required if p.required else parts).extend(words)
    found = {" ".join([name, *required]): parts}
    for word, inner in getattr(command, "commands", {}).items():
        found |= _commands(f"{name} {word}", inner)
    return found


def _tables(path, table):
    found = {f"[{path}]" if path else "a config": _keys(table)}
    for name, field in table.model_fields.items():
        inner = [kind for kind in _kinds(field.annotation) if _is_table(kind)]
        if inner and name not in ("algo", "plugin"):
            named = ".NAME" if typing.get_origin(field.annotation) is dict else ""
            found |= _tables(f"{path}.{name}{named}".lstrip("."), inner[0])
    return found


def _keys(table):
    """One word for each form that a value may take, so that another form is no break."""
    keys = []
    for name, field in table.model_fields.items():
        keys += [f"{name}={schema}" for schema in _schemas(field.annotation) if name != "plugin"]
    return keys


def _schemas(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return [f'"{choice}"' for choice in arguments]
    if origin in (typing.Union, types.UnionType):
        return [schema for argument in arguments for schema in _schemas(argument)]
    if origin is typing.Annotated:
        return _schemas(arguments[0])
    if origin in (list, tuple):
        return [f"[{schema}]" for schema in _schemas(arguments[0])]
    if annotation is Schedule:
        return ["float", "schedule"]
    if origin is dict or _is_table(annotation):
        return ["table"]
    return ["none" if annotation is type(None) else annotation.__name__.lower()]


def _kinds(annotation):
    return [annotation, *(kind for inner in typing.get_args(annotation) for kind in _kinds(inner))]


def _is_table(kind):
    return inspect.isclass(kind) and issubclass(kind, BaseModel)
