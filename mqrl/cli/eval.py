"""`mqrl eval` and `mqrl export`, which score a version and write it as an ONNX file."""

import contextlib
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from mqrl.algorithms import names_where
from mqrl.api.evaluating import Question, report_on
from mqrl.api.files import replacing, user_path
from mqrl.api.terminal import number, say
from mqrl.cli import options as o
from mqrl.cli.output import print_result
from mqrl.config.packages import require
from mqrl.config.paths import kind_of_demos
from mqrl.config.tables import parse_assignments
from mqrl.config.validation import validate
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.location import RunLocation
from mqrl.fleet.supervisor import Interrupted
from mqrl.run.record import open_run
from mqrl.run.stored.best import scores
from mqrl.run.stored.code import ready_to_act
from mqrl.run.stored.versions import load_version
from mqrl.wire.tensors import under


@o.grouped
def eval_(
    version: o.Version = "latest",
    episodes: Annotated[
        str | None, Option("--episodes", metavar="N", help="By default, the run's eval.episodes.")
    ] = None,
    sample: Annotated[bool, Option("--sample", help="Draw each action, as training does.")] = False,
    seed: Annotated[
        str | None, Option("--seed", metavar="N", help="The first episode's seed; the next has N + 1.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Play a variant, as in env.kwargs.wind=2."),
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
    """Score a version on fixed seeds: the mean return, its 95% interval, and the episode metrics."""
    asked = {"version": version, "episodes": episodes, "sample": sample, "seed": seed, "video": video}
    asked |= {"policy": policy, "against": against, "simulations": simulations}
    question, overrides = validate(Question, asked, "--"), parse_assignments(settings or [])
    try:
        report = report_on(RunLocation.of(*where), question, overrides)
    except Interrupted:
        raise MqrlError("Stopped before the episodes had ended.") from None
    print_result(str(report), asdict(report), as_json=as_json)


@o.grouped
def export(
    file: Annotated[
        str,
        Argument(
            metavar="FILE.onnx", help="The file to write; or minari:ID, for the archive.", show_default=False
        ),
    ],
    version: o.Version = "latest",
    policy: o.Policy = None,
    sample: Annotated[bool, Option("--sample", help="Make the file draw each action at random.")] = False,
    trust_code: Annotated[
        bool, Option("--trust-code", help="Run the encoder or algorithm that was shipped with the run.")
    ] = False,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Write a version as one ONNX file: raw observations in, the environment's actions out."""
    if kind_of_demos(file) == "minari":
        _export_archive(file.partition(":")[2].strip(), RunLocation.of(*where), as_json=as_json)
        return
    location = RunLocation.of(*where)
    objects, record = open_run(location.store, location.run)
    record = ready_to_act(objects, record, trusted=trust_code, option="--trust-code")
    entry = record.policy(policy)
    if sample and not record.algorithm.samples:
        others = names_where(lambda other: other.samples)
        raise BadInput(
            f"--sample is for {others}. The policy of {record.algo_name} has one action for each input."
        )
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
        about = {"mqrl.run": objects.run, "mqrl.version": str(found), "mqrl.sample": str(sample).lower()}
        size = draft.write_bytes(to_onnx(entry.net_spec, network, about, sample=sample))
    sides = dict(zip(("inputs", "outputs"), ports(entry.net_spec), strict=True))
    lines = [f"Wrote version {found} of {objects.run!r} to {file} ({size / 1000:,.0f} kB)."]
    width = max(len(port.name) for side in sides.values() for port in side)
    for label, side in sides.items():
        for port in side:
            shape = ", ".join(map(str, ("batch", *port.shape)))
            lines.append(f"  {label[:-1]:<7} {port.name:<{width}}  {port.dtype:<8} [{shape}]")
    if entry.net_spec.state_size:
        lines.append("Start each episode with a state of zeros, and then pass next_state back in.")
    if not sample and "greedy_mean" in (score := scores(objects, {found}).get(found, {})):
        say(
            f"This file takes greedy actions, which scored {number(score['greedy_mean'])}. Sampled ones "
            f"scored {number(score['mean'])}, so export it with --sample."
        )
    result = {
        "run": objects.run,
        "version": found,
        "sample": sample,
        "file": str(user_path(file)),
        "bytes": size,
    }
    result |= {label: [asdict(port) for port in side] for label, side in sides.items()}
    print_result("\n".join(lines), result, as_json=as_json)


def _export_archive(name: str, location: RunLocation, *, as_json: bool) -> None:
    """Writes the run's archive as a Minari data set."""
    from mqrl.run.demos.minari import write_minari
    from mqrl.run.stored.increments import segments

    objects, record = open_run(location.store, location.run)
    result = {"run": objects.run, **write_minari(name, record, objects.run, segments(objects))}
    text = f"Wrote {result['episodes']:,} episodes of {result['steps']:,} steps in all to {result['file']}."
    print_result(text, result, as_json=as_json)
