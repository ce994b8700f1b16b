"""`mqrl eval` and `mqrl export`, which score a version and write it as an ONNX file."""

import contextlib
import functools
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mqrl.api.terminal import number, say
from mqrl.cli import options as o
from mqrl.cli.output import print_result, replacing, user_path
from mqrl.config.objects import names_in, require_held
from mqrl.config.packages import require
from mqrl.config.sections import EvalSettings
from mqrl.config.settings import require_python_environment
from mqrl.config.validation import validate
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.fleet.task import edited_files
from mqrl.run.record import open_run
from mqrl.run.stored.code import has_project, ready_to_act, with_shipped_code
from mqrl.run.stored.versions import load_version
from mqrl.run.worker import temporary_slot
from mqrl.wire.tensors import under


@o.grouped
def eval_(
    version: o.Version = "latest",
    episodes: Annotated[
        str | None, Option("--episodes", metavar="N", help="By default, the run's eval.episodes.")
    ] = None,
    video: Annotated[
        str | None, Option("--video", metavar="FILE", help="Film the first episode, as .mp4 or .gif.")
    ] = None,
    policy: o.Policy = None,
    against: Annotated[
        str | None,
        Option(
            "--against",
            metavar="V",
            help="An opponent: a version, random, perfect or rollouts:N. In self-play, random by default.",
        ),
    ] = None,
    simulations: o.Simulations = None,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Score a version on fixed seeds: the mean return and its 95% interval."""
    location = RunLocation.of(*where)
    objects, record = open_run(location.store, location.run)
    if record.shipped and not has_project(record):
        say("The project is not on this host, so this plays the code that was shipped with the run.")
        record = with_shipped_code(objects, record)
    config = record.config
    require_python_environment(config)
    require_held(config.table()["env"])
    if edited := [file.name for file in edited_files(record) if Path(file.path).exists()]:
        say(f"This plays the code as it is now. The run trained on another version of {', '.join(edited)}.")
    settings = config.eval if episodes is None else validate(EvalSettings, {"episodes": episodes}, "--")
    request = {
        "store": location.store.url,
        "run": objects.run,
        "version": version,
        "episodes": settings.episodes,
        "objects": list(names_in(config.table())),
    }
    if policy is not None:
        record.policy(policy)
    if against is not None and not record.mapping:
        raise BadInput(
            f"--against needs an environment with several agents, and {config.env.target} has one."
        )
    default = "random" if config.selfplay.enabled else None
    request |= {"policy": policy, "simulations": simulations}
    request["against"] = default if against is None else against.strip().lower()
    try:
        with (
            contextlib.nullcontext() if video is None else replacing(video, (".mp4", ".gif")) as draft,
            temporary_slot(location.live_broker(objects, record), config, "eval") as slot,
            Supervisor() as supervisor,
        ):
            request |= {"slot": slot, "video": draft and str(draft)}
            ask = functools.partial(supervisor.ask, "scorer", headline="The evaluation failed.")
            if draft and config.collector.vector == "process":  # the filmed copy needs a process too
                filmed = ask(request | {"episodes": 0})
                result = {"run": objects.run, **ask(request | {"video": None}), **filmed}
            else:
                result = {"run": objects.run, **ask(request)}
    except Interrupted:
        raise MqrlError("Stopped before the episodes had ended.") from None
    if video is not None:
        result["video"]["file"] = str(user_path(video))
    print_result(_score_text(result, config.eval.max_episode_steps), result, as_json=as_json)


@o.grouped
def export(
    file: Annotated[str, Argument(metavar="FILE.onnx", help="The file to write.", show_default=False)],
    version: o.Version = "latest",
    policy: o.Policy = None,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the encoder or algorithm that was shipped with the run.")
    ] = False,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Write a version as one ONNX file: raw observations in, the environment's actions out."""
    location = RunLocation.of(*where)
    objects, record = open_run(location.store, location.run)
    record = ready_to_act(objects, record, trusted=trust_code, option="--trust-code")
    entry = record.policy(policy)
    found, tensors = load_version(objects, version)
    for package in ("torch", "onnx", "onnxscript"):
        require(package, "mqrl export")
    # A user's encoder may print.
    with replacing(file, (".onnx",)) as draft, contextlib.redirect_stdout(sys.stderr):
        from mqrl.algorithms.plugins import check_greedy
        from mqrl.nets.export import ports, to_onnx
        from mqrl.run.actors import make_actor

        network = record.algorithm.make_network(entry.net_spec)
        network.load_arrays(under(entry.prefix, tensors))
        if record.config.plugin and record.config.plugin.acts:
            (actor := make_actor(record, entry=entry)).load(under(entry.prefix, tensors))
            check_greedy(actor, network)
        about = {"mqrl.run": objects.run, "mqrl.version": str(found)}
        size = draft.write_bytes(to_onnx(entry.net_spec, network, about))
    sides = dict(zip(("inputs", "outputs"), ports(entry.net_spec), strict=True))
    lines = [f"Wrote version {found} of {objects.run!r} to {file} ({size / 1000:,.0f} kB)."]
    width = max(len(port.name) for side in sides.values() for port in side)
    for label, side in sides.items():
        for port in side:
            shape = ", ".join(map(str, ("batch", *port.shape)))
            lines.append(f"  {label[:-1]:<7} {port.name:<{width}}  {port.dtype:<8} [{shape}]")
    if entry.net_spec.state_size:
        lines.append("Start each episode with a state of zeros, and then pass next_state back in.")
    result = {"run": objects.run, "version": found, "file": str(user_path(file)), "bytes": size}
    result |= {label: [asdict(port) for port in side] for label, side in sides.items()}
    print_result("\n".join(lines), result, as_json=as_json)


def _score_text(result: dict[str, Any], max_steps: int) -> str:
    """Puts the result of an evaluation into sentences."""
    count, returns = result["episodes"], result["returns"]
    lines = [f"Version {result['version']} of {result['run']!r} scores {number(result['mean'])}"]
    if result["interval"]:
        low, high = map(number, result["interval"])
        lines[0] += f" (95% interval {low} to {high}) over {count:,} episodes."
        lines.append(
            f"Returns run from {number(min(returns))} to {number(max(returns))}; "
            f"episodes last {number(sum(result['lengths']) / count)} steps on average."
        )
    else:
        lines[0] += f" in one episode of {result['lengths'][0]:,} steps."
    if match := result["match"]:
        rival = match["against"] if isinstance(match["against"], str) else f"version {match['against']}"
        lines.append(
            f"Against {rival} it takes {match['score']:.1%} of the points ({match['elo']:+.0f} Elo): "
            f"{match['wins']:,} wins, {match['draws']:,} draws and {match['losses']:,} losses."
        )
    lines += [f"  {name}: {number(mean)}" for name, mean in (result["policies"] or {}).items()]
    if result["cut"]:
        lines.append(
            f"{result['cut']:,} of {count:,} had not ended at eval.max_episode_steps = {max_steps:,}."
        )
    if video := result["video"]:
        lines.append(f"Wrote {video['file']}: {video['frames']:,} frames, return {number(video['return'])}.")
    return "\n".join(lines)
