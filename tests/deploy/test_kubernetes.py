"""kustomize's output on a real API server, and then each pod that it holds run as a plain process."""

import json
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from mqrl.fleet.supervisor import GRACE_S, LEARNER_GRACE_S
from tests.deploy.compose import Compose, fresh_copy, model
from tests.deploy.containers import PATIENCE_S, Engine
from tests.deploy.kubernetes import ApiServer, Etcd, Node
from tests.support.scraping import scrape

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROLES = ("learner", "evaluator", "autoscaler", "collector", "gateway")
STRICT = ("--validate=strict", "--warnings-as-errors")


def edit(folder, *changes):
    text = (folder / "kustomization.yaml").read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "kustomization.yaml").write_text(text)


@pytest.fixture(scope="module")
def api(folder, tmp_path_factory):
    """With everything applied, the gateway included. The store is to be compose's SeaweedFS."""
    settings = model(folder)["services"]["init"]["environment"]
    store = "".join(f"{k}={v}\n" for k, v in settings.items() if k.startswith(("AWS_", "MQRL_STORE")))
    (folder / "secrets/store.env").write_text(store)
    edit(
        folder, ("# - kubernetes/gateway", "- kubernetes/gateway"), ("# - {name: gateway", "- {name: gateway")
    )
    root = tmp_path_factory.mktemp("kubernetes")
    with Etcd(root) as etcd, ApiServer(root, etcd) as api:
        api.kubectl("apply", "-f", Path(__file__).with_name("scaled-objects.yaml"))
        api.kubectl("wait", "--for=condition=Established", "crd/scaledobjects.keda.sh")
        api.kubectl("apply", "-k", folder, *STRICT)
        yield api


def try_out(api, thing, **options):
    return api.kubectl("create", "--dry-run=server", "-f", "-", *STRICT, text=json.dumps(thing), **options)


def test_nothing_is_applied_until_secrets_are_made(api, tmp_path):
    done = api.kubectl("kustomize", fresh_copy(tmp_path), check=False)
    assert (done.returncode, done.stdout, ".env" in done.stderr) == (1, "", True)


def test_every_pod_is_admitted_as_restricted_and_holds_no_password_itself(api, folder):
    workloads = api.get("deployments,jobs")["items"]
    assert sorted(item["metadata"]["name"] for item in workloads) == sorted([*ROLES, "init"])
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": item["metadata"] | {"resourceVersion": ""},
            "spec": item["spec"]["template"]["spec"],
        }
        for item in workloads
    ]
    try_out(api, {"apiVersion": "v1", "kind": "List", "items": pods})
    pods[0]["spec"]["securityContext"]["runAsNonRoot"] = False
    assert "PodSecurity" in try_out(api, pods[0], check=False).stderr
    assert "redis://" not in json.dumps(workloads)


def test_the_learner_has_a_gpu_and_every_role_has_time_to_stop(api):
    pods = {
        item["metadata"]["name"]: item["spec"]["template"]["spec"] for item in api.get("deployments")["items"]
    }
    assert [name for name, pod in pods.items() if "nvidia.com/gpu" in json.dumps(pod)] == ["learner"]
    for name, pod in pods.items():
        assert pod["terminationGracePeriodSeconds"] >= 5 + (LEARNER_GRACE_S if name == "learner" else GRACE_S)


@pytest.mark.parametrize(
    ("change", "roles", "gpu"),
    [
        (("# - kubernetes/no-gpu", "- kubernetes/no-gpu"), ROLES, False),
        (("- kubernetes/collectors", "#"), ("learner", "gateway"), True),
        (("  - kubernetes/gateway", ""), ROLES[:-1], True),
    ],
)
def test_each_choice_of_components_is_valid(api, folder, tmp_path, change, roles, gpu):
    copy = Path(shutil.copytree(folder, tmp_path / "deploy"))
    edit(copy, change)
    text = api.kubectl("kustomize", copy).stdout
    # A Job cannot be changed, and no controller here removes the one that was applied.
    api.kubectl("apply", "--dry-run=server", "-f", "-", *STRICT, text=text.replace(": init\n", ": init-2\n"))
    assert {
        item["metadata"]["name"] for item in yaml.safe_load_all(text) if item["kind"] == "Deployment"
    } == set(roles)
    assert ("nvidia.com/gpu" in text, "learner.device=cuda" in text) == (gpu, gpu)
    assert ("learner.device=auto" in text) != gpu


def test_another_namespace_moves_everything_and_kedas_address_too(api, folder, tmp_path):
    copy = Path(shutil.copytree(folder, tmp_path / "deploy"))
    edit(copy, ("namespace: mqrl", "namespace: other"))
    items = {item["kind"]: item for item in yaml.safe_load_all(api.kubectl("kustomize", copy).stdout)}
    assert items.pop("Namespace")["metadata"]["name"] == "other"
    assert {item["metadata"]["namespace"] for item in items.values()} == {"other"}
    url = items["ScaledObject"]["spec"]["triggers"][0]["metadata"]["url"]
    assert url == "http://autoscaler.other.svc:9100/scale"


def test_the_scaled_object_makes_a_valid_horizontal_pod_autoscaler(api):
    spec = api.get("scaledobject/collector")["spec"]
    (trigger,) = spec["triggers"]
    target = {"type": trigger["metricType"], "averageValue": trigger["metadata"]["targetValue"]}
    autoscaler = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", **spec["scaleTargetRef"]},
        "minReplicas": spec["minReplicaCount"],
        "maxReplicas": spec["maxReplicaCount"],
        "metrics": [{"type": "External", "external": {"metric": {"name": "count"}, "target": target}}],
        **spec["advanced"]["horizontalPodAutoscalerConfig"],
    }
    try_out(
        api,
        {
            "apiVersion": "autoscaling/v2",
            "kind": "HorizontalPodAutoscaler",
            "metadata": {"name": "a"},
            "spec": autoscaler,
        },
    )


@pytest.fixture(scope="module")
def cluster(api, folder, images, tmp_path_factory):
    with Engine(tmp_path_factory.mktemp("node")) as engine:
        node = Node(api, engine, images)
        valkey = node.start("valkey")
        Compose(folder, engine, images).up("bucket").ends()
        valkey.until(lambda: node.passes(valkey, "readinessProbe"), "readiness")
        node.start("init").ends()
        assert node.templates.keys() == {"valkey", "init", *ROLES}
        # No pod here gets a GPU, which the learner must not pass over. Then on as kubernetes/no-gpu has it.
        without_gpu = node.start("learner")
        assert without_gpu.process.wait(PATIENCE_S) == 2
        assert "learner.device is cuda, but" in without_gpu.log
        node.templates["init"]["spec"]["containers"][0]["args"][-1] = "learner.device=auto"
        node.start("init").ends()
        yield engine, node, {role: node.start(role) for role in ROLES}


def test_every_pod_passes_its_probes_and_the_run_trains(cluster):
    engine, node, pods = cluster
    for pod in pods.values():
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            pod.until(lambda pod=pod, probe=probe: node.passes(pod, probe), probe)
    port = node.templates["learner"]["metadata"]["annotations"]["prometheus.io/port"]
    with engine.network.inside():
        url = f"http://{pods['learner'].host.address}:{port}"
        pods["learner"].until(lambda: scrape(url).get("mqrl_updates", 0) >= 3, "training")


def test_a_simulator_reaches_the_gateway_through_its_service(cluster, folder, images):
    engine, node, _ = cluster
    address = f"tcp://gateway.mqrl.svc:{node.service_port('gateway', 5555)}"
    assert engine.simulate(images["collector"], address, folder / "secrets/gateway") >= 1


def test_the_count_that_keda_would_read_becomes_the_replicas_and_outlasts_an_apply(api, cluster, folder):
    engine, node, pods = cluster
    spec = api.get("scaledobject/collector")["spec"]
    trigger, target = spec["triggers"][0]["metadata"], f"deployment/{spec['scaleTargetRef']['name']}"
    url, autoscaler = urlsplit(trigger["url"]), pods["autoscaler"]
    assert engine.network.addresses(url.hostname) == [autoscaler.host.address]

    def replicas():
        status, text = autoscaler.get(node.service_port("autoscaler", url.port), url.path)
        return status == 200 and json.loads(text)[trigger["valueLocation"]] // int(trigger["targetValue"])

    assert autoscaler.until(replicas, "a count") >= 1
    assert autoscaler.succeeds("mqrl", "scale", "7")
    autoscaler.until(lambda: replicas() == 7, "the count that was asked for")
    api.kubectl("scale", target, f"--replicas={replicas()}")
    api.kubectl("apply", "-k", folder, *STRICT)
    assert api.get(target)["spec"]["replicas"] == 7


def test_every_pod_stops_cleanly_within_its_grace_period(cluster):
    _, node, pods = cluster
    for pod in pods.values():
        pod.terminate()
    for name, pod in pods.items():
        pod.ends(node.templates[name]["spec"]["terminationGracePeriodSeconds"])
