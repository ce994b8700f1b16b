"""`mqrl check`, which tries all that a run needs and names each fix."""

import contextlib
import logging
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from mqrl.api.terminal import showing_logs
from mqrl.broker.connection import Broker, Denied
from mqrl.checks.findings import Finding, failed, ok, warning
from mqrl.cli import options as o
from mqrl.cli.output import print_result
from mqrl.config.packages import is_installed
from mqrl.config.settings import Config
from mqrl.config.shipped import Shipped
from mqrl.errors import BadInput, MqrlError
from mqrl.fleet.choosing import answer_for, choice_lines, choose, seeks_goals
from mqrl.fleet.copies import with_collector
from mqrl.fleet.demos import check_demonstrations
from mqrl.fleet.embedded import EmbeddedServer
from mqrl.fleet.location import READ_TIMEOUT_S, RunLocation
from mqrl.fleet.revising import Revised, revise
from mqrl.fleet.supervisor import Interrupted, Supervisor
from mqrl.fleet.task import check_variants, with_choices
from mqrl.gateway.endpoint import Endpoint
from mqrl.gateway.protocol import external_spec
from mqrl.run.catalog import run_names
from mqrl.run.record import Record, open_run, read_record, require_same_spaces
from mqrl.run.stored.code import with_shipped_code
from mqrl.run.stored.increments import starting_archive
from mqrl.run.worker import temporary_slot
from mqrl.store.layout import RunStore
from mqrl.wire.spaces import EnvSpec


@o.grouped
def check(
    target: o.Target = None,
    algo: o.Algo = None,
    settings: o.Set = None,
    *,
    where: o.Where,
    as_json: o.Json = False,
) -> None:
    """Try the environment, Redis, the store and the GPU. With no TARGET, the environment is the run's."""
    location = RunLocation.of(*where)
    overrides = o.Given(algo, settings=settings).overrides()
    report = _Report(as_json)
    revised = config = None
    if target is not None and location.run is None:
        # A mistake in it should not wait for a slow store.
        revised = revise(target, overrides, None, store=location.store)

    stored = None
    with report.trying("store"):
        report.add(try_store(location))
        if location.run or (target is None and len(run_names(location.store)) == 1):
            location = replace(location, run=location.run or run_names(location.store)[0])
            stored = read_record(RunStore(location.store, str(location.run)))
            if stored and target is None:  # as a role would run it
                stored = with_shipped_code(RunStore(location.store, str(location.run)), stored)
    if location.run and target is None and not report.status:
        # As it stands if nothing changes: this host may keep the run's files in another folder.
        config = (stored or open_run(location.store, location.run)[1]).config
        revised = revise(config.env.target, overrides, stored) if overrides else None
    elif location.run and target is not None:
        revised = revise(target, overrides, stored, store=location.store)
    elif overrides and target is None and not report.status:
        raise BadInput("Settings need a TARGET to apply to, as in: mqrl check CartPole-v1 --set algo.lr=1e-3")
    with report.trying("redis"):
        report.add(try_redis(location))
    try:
        new = revised if revised and not revised.stored else None
        shipped = stored.shipped if stored and target is None else None
        _try_roles(report, location, revised.config if revised else config, stored, new, shipped)
    except Interrupted:
        raise MqrlError("Stopped before the checks had ended.") from None
    report.finish()


class _Report:
    """Gathers the findings, and shows each as it comes, since a slow environment can take minutes."""

    def __init__(self, as_json: bool) -> None:
        self.status = 0
        self._as_json = as_json
        self._findings: list[Finding] = []

    def add(self, *findings: Finding) -> None:
        for finding in findings:
            self._findings.append(finding)
            self.status = max(self.status, int(finding["status"] == "failed"))
            if not self._as_json:
                text = finding["text"].replace("\n", "\n" + " " * 22)
                print_result(f"{finding['status']:<8} {finding['name']:<12} {text}")

    @contextlib.contextmanager
    def trying(self, name: str) -> Iterator[None]:
        """Records an error inside the block as a failed check, and lets the other checks go on."""
        try:
            yield
        except MqrlError as error:
            self.add(failed(name, str(error)))
            self.status = max(self.status, error.exit_status)

    def finish(self) -> None:
        """Prints the conclusion, and exits with the worst status so far."""
        text = "Mend what failed, and check again." if self.status else "Nothing failed."
        print_result(text, {"ok": not self.status, "checks": self._findings}, as_json=self._as_json)
        raise typer.Exit(self.status)


def _try_roles(
    report: _Report,
    location: RunLocation,
    config: Config | None,
    stored: Record | None,
    new: Revised | None,
    shipped: Shipped | None,
) -> None:
    """Tries the environment and the learner, each in a child process, or a gateway's address.

    `new` has the settings of a run that does not exist yet, for which the choices of `train` are made.
    """
    spaces = None
    with Supervisor() as supervisor:
        supervisor.shipped = shipped
        if config and config.external:
            with report.trying("environment"):
                spec = external_spec(config)
                report.add(ok("environment", f"outside: {spec.observation!s:.200} -> {spec.action!s:.200}"))
                spaces, config = spec.to_json(), _chosen(report, new, None) if new else config
                _check_fit(location, config, spec, stored)
                _try_demonstrations(report, Record.first(config, spec), supervisor, stored)
            with report.trying("gateway"):
                report.add(try_gateway(Endpoint.of()))
        elif config:
            with report.trying("environment"):
                broker = (
                    location.live_broker(RunStore(location.store, str(location.run)), stored)
                    if stored
                    else None
                )
                with temporary_slot(broker, config, "check") as slot:
                    how = {"thorough": True, "goals": seeks_goals(new) if new else config.hindsight}
                    found = supervisor.ask("probe", {"config": config.table(), "slot": slot, **how}, "")
                    report.add(*found["findings"])
                    with report.trying("variant"):
                        sized = with_collector(config, envs=found["envs"])
                        if tried := check_variants(
                            sized, EnvSpec.from_json(found["spaces"]), supervisor, slot
                        ):
                            said = f"with {', '.join(tried):.200} it starts, and has the same spaces"
                            report.add(ok("variant", said))
                spaces, config = found["spaces"], _chosen(report, new, found) if new else config
                fitted = with_choices(config, answer_for(config, found))
                _check_fit(location, *fitted, stored)
                _try_demonstrations(report, Record.first(*fitted), supervisor, stored)
        else:
            report.add(warning("environment", "Not tried. Name one, as in: mqrl check CartPole-v1"))
        if is_installed("torch"):
            request = {
                "config": config and config.table(),
                "device": config.learner.device if config else "auto",
            }
            with report.trying("learner"):
                report.add(*supervisor.ask("learner_trial", {**request, "spaces": spaces}, ""))
        else:
            report.add(
                warning("learner", "There is no torch, so this host can run collectors, but no learner.")
            )


def _chosen(report: _Report, new: Revised, found: dict[str, Any] | None) -> Config:
    """Reports what `train` would choose for a new run, and returns the config with those choices."""
    chosen = choose(new, found)
    report.add(*(ok("choice", line) for line in choice_lines(chosen)))
    return chosen.config


def _check_fit(location: RunLocation, config: Config, spec: EnvSpec, stored: Record | None) -> None:
    """Raises unless the environment's spaces suit the config, the stored run and any starting archive."""
    if stored:
        require_same_spaces(stored, spec)
    record = Record.first(config, spec)
    record.check_sizes()
    if config.start.archive and not stored:
        starting_archive(location.store, record)


def _try_demonstrations(
    report: _Report, record: Record, supervisor: Supervisor, stored: Record | None
) -> None:
    if record.config.start.demos and not stored:
        with report.trying("demos"):
            report.add(ok("demos", check_demonstrations(record, supervisor, learns_here=True)))


def try_store(location: RunLocation) -> Finding:
    """Writes, reads, lists and deletes one object."""
    store, data = location.store, secrets.token_bytes(1000)
    store.check()
    folder = f"{f'{location.run}/' if location.run else ''}.check-{secrets.token_hex(4)}"
    key, started = f"{folder}/probe", time.monotonic()
    store.put(key, data)
    try:
        whole = store.get(key) == data and store.keys(folder) == [key]
    finally:
        store.delete([key])
    if not whole or store.keys(folder):
        fix = "Use a store whose reads and listings are consistent."
        return failed("store", f"{store.url} does not show what was just written or deleted. {fix}")
    return ok("store", f"{store.url}: wrote, read, listed and deleted in {_ms_since(started)}")


def try_redis(location: RunLocation) -> Finding:
    """Tries the given Redis and its user's rights, or else starts an embedded server once."""
    if location.redis:
        text = _describe_server(location.redis)[0]
        location.check_redis("collector")
        try:
            location.check_redis("learner")
        except Denied as error:
            return warning("redis", f"{text}. This user can run collectors, but no learner. {error}")
        return ok("redis", text)
    if location.store.path is None:
        return failed("redis", f"Roles on {location.store.url} need a Redis. Give --redis or MQRL_REDIS.")
    with tempfile.TemporaryDirectory() as folder, showing_logs(level=logging.ERROR):
        server = EmbeddedServer(Path(folder))
        try:
            program = _describe_server(server.ensure())[1]
        finally:
            server.release()
    if location.shared is not None:
        if program:
            return ok("redis", f"a learner on this host would start a shared {program}")
        return warning(
            "redis", "This host has no Redis 7 or Valkey server, which a learner needs to share one."
        )
    if program:
        return ok("redis", f"none is given, so each run starts a private {program}")
    return warning(
        "redis",
        "No Redis 7 or Valkey server is installed, so runs use fakeredis. A real one is at least twice as "
        "fast: run `make setup`, or install redis-server or valkey-server.",
    )


def try_gateway(endpoint: Endpoint) -> Finding:
    """Tries to listen on the gateway's address."""
    from mqrl.gateway.listener import AddressTaken, listening  # few commands need ZeroMQ

    try:
        with listening(endpoint, 1000):
            return ok("gateway", f"can listen on {endpoint}")
    except AddressTaken as error:
        return warning("gateway", f"{error} If that is this run's gateway, all is well.")


def _describe_server(url: str) -> tuple[str, str | None]:
    """Returns a line about a server, and its program if it is a real server that reveals that."""
    with contextlib.closing(Broker(url, "check", "check", READ_TIMEOUT_S)) as broker:
        broker.check()
        started = time.monotonic()
        broker.command("PING")
        delay, about = _ms_since(started), {}
        with contextlib.suppress(MqrlError):  # managed servers and ACLs may hide INFO
            about = broker.command("INFO", "server")
    kind = "Valkey" if "valkey_version" in about else "Redis"
    name = f"{kind} {about.get(f'{kind.lower()}_version', '')}".strip()
    program = about.get("executable")
    return f"{name} at {broker.address} answers in {delay}", f"{name} ({program})" if program else None


def _ms_since(started: float) -> str:
    return f"{1000 * (time.monotonic() - started):,.1f} ms"
