"""`mqrl export`: a version as one ONNX file."""

import contextlib
import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument

from mqrl.cli import options as o
from mqrl.cli.files import replacing, user_path
from mqrl.cli.terminal import answer
from mqrl.config.packages import require
from mqrl.fleet.place import Place
from mqrl.run.record import open_run
from mqrl.run.stored.versions import load_version
from mqrl.wire.tensors import under


def export(
    file: Annotated[str, Argument(metavar="FILE.onnx", help="The file to write.", show_default=False)],
    version: o.Version = "latest",
    policy: o.Policy = None,
    run: o.Run = None,
    redis: o.Redis = None,
    store: o.Store = None,
    as_json: o.Json = False,
) -> None:
    """Write a version as one ONNX file: raw observations in, the environment's actions out."""
    place = Place.of(run, redis, store)
    objects, record = open_run(place.store, place.run)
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
    answer("\n".join(lines), result, as_json=as_json)
