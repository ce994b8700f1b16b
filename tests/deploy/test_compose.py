"""compose.yaml: validated by compose, and then each of its services but Grafana run as a plain process."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
import yaml

from tests.deploy.compose import RUN, Compose, compose, fresh_copy, model, passwords
from tests.deploy.containers import Engine
from tests.deploy.images import DEPLOY
from tests.deploy.monitoring import ALERTS, Prometheus

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROLES = ("learner", "evaluator", "autoscaler", "collector", "gateway")


def test_nothing_starts_until_secrets_are_made(tmp_path):
    done = compose(fresh_copy(tmp_path), "config", "--quiet")
    assert (done.returncode != 0, "./make-secrets.sh" in done.stderr) == (True, True)
    assert not re.search(r"\$\{\w*(PASSWORD|KEY|REDIS):?-", (DEPLOY / "compose.yaml").read_text())


def test_each_published_port_is_on_loopback_and_behind_a_secret_that_was_just_made(folder):
    services = model(folder)["services"]
    published = {
        name: [port["host_ip"] for port in s["ports"]] for name, s in services.items() if "ports" in s
    }
    assert published == {"grafana": ["127.0.0.1"], "gateway": ["127.0.0.1"]}
    assert (
        services["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD"]
        == passwords(folder)["GRAFANA_PASSWORD"]
    )
    assert "--keys" in services["gateway"]["command"]


def test_the_gpu_file_gives_one_to_the_learner_and_has_the_run_insist_on_it(folder):
    services = model(folder, "-f", "compose.yaml", "-f", "compose.gpu.yaml")["services"]
    assert services["learner"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert services["init"]["command"][-2:] == ["--set", "learner.device=cuda"]
    assert model(folder)["services"]["init"]["command"][-2:] == ["--set", "learner.device=auto"]


def test_the_learner_may_run_what_it_compiles_and_its_image_can_be_built_for_cuda_12(folder, tmp_path):
    copy = Path(shutil.copytree(folder, tmp_path / "deploy"))
    with (copy / ".env").open("a") as settings:
        settings.write("CUDA=cu126\n")
    learner = model(copy, "-f", "compose.yaml", "-f", "compose.gpu.yaml")["services"]["learner"]
    assert (learner["tmpfs"], learner["build"]["args"]["CUDA"]) == (["/tmp:exec"], "cu126")


def test_grafana_is_given_the_dashboard_and_the_address_of_prometheus(folder):
    services = model(folder)["services"]
    files = {v["target"]: Path(v["source"]) for v in services["grafana"]["volumes"] if v["type"] == "bind"}
    read = {
        Path(inside).parent.name: yaml.safe_load(here.read_text())
        for inside, here in files.items()
        if here.suffix == ".yml"
    }
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert read["dashboards"]["providers"][0]["options"]["path"] == str(Path(home).parent)
    assert json.loads(files[home].read_text())["panels"]
    assert read["datasources"]["datasources"][0]["url"] == "http://prometheus:9090"


@pytest.fixture(scope="module")
def stack(folder, images, tmp_path_factory):
    # A replay run has every metric, and the two replicas get a collector each.
    config = tomllib.loads((DEPLOY / "project/run.toml").read_text())
    config |= {"algo": {"name": "dqn"}, "autoscale": {"min": 2, "max": 2}}
    (folder / "project/run.toml").write_text(tomli_w.dumps(config))
    with Engine(tmp_path_factory.mktemp("compose")) as engine:
        stack = Compose(folder, engine, images)
        stack.up(*ROLES, "prometheus")
        assert stack.services.keys() - stack.containers.keys() == {"grafana"}
        stack.second_collector = stack.replica("collector")
        yield stack


def test_the_images_do_not_run_as_root_and_the_collectors_has_no_torch(stack, images):
    assert [image.user for image in images.values()] == ["10001:10001"] * 2
    assert stack.containers["collector"].succeeds("python", "-c", "import mqrl, onnxruntime")
    assert not stack.containers["collector"].succeeds("python", "-c", "import torch")


def test_every_role_becomes_healthy(stack):
    for role in ROLES:
        container = stack.containers[role]
        container.until(lambda c=container: c.get(9100, "/readyz")[0] == 200, "readiness")
        stack.await_health(role)


def test_a_simulator_with_its_key_acts_through_the_gateway(stack, images):
    assert (
        stack.engine.simulate(images["collector"], "tcp://gateway:5555", stack.folder / "secrets/gateway")
        >= 1
    )


def test_the_store_lets_nobody_in_without_its_key(stack):
    seaweedfs = stack.containers["seaweedfs"]
    assert seaweedfs.get(8333, "/mqrl")[0] == 403
    assert [seaweedfs.get(port, "/")[0] for port in (8080, 8888, 9333)] == [None] * 3


def test_prometheus_finds_every_replica_and_evaluates_every_query_and_rule(stack):
    container = stack.containers["prometheus"]
    container.until(lambda: container.get(9090, "/-/ready")[0] == 200, "readiness")
    prometheus = Prometheus(lambda path: container.get(9090, path))
    container.until(lambda: prometheus.values("mqrl_redis_up") == [1] * 6, "all six supervisors")
    container.until(lambda: not prometheus.empty_queries(RUN), "an answer to every query")
    assert {rule["name"]: rule["health"] for rule in prometheus.rules()} == dict.fromkeys(ALERTS, "ok")
    container.until(lambda: not prometheus.alerts(), "no alert")

    (produced,), (counted,) = map(
        prometheus.values, ["sum(mqrl_produced_steps)", "sum(mqrl_steps) - sum(mqrl_produced_steps)"]
    )
    later = stack.run("autoscaler", "status", "--json").ends().json
    assert 0 < produced <= later["steps"]["produced"]
    assert counted == 0
    assert prometheus.values("count(mqrl_produced_steps)") == [1]
    container.until(lambda: prometheus.values('mqrl_processes{role="collector"}') == [1, 1], "a shared count")


def test_every_role_stops_cleanly_within_its_grace_and_has_logged_only_json(stack):
    containers = [*(stack.containers[role] for role in ROLES), stack.second_collector]
    for container in containers:
        container.terminate()
    for container in containers:
        container.ends(int(stack.services[container.name]["stop_grace_period"].removesuffix("s")))
        assert [type(json.loads(line)) for line in container.log.splitlines()].count(dict) > 0
