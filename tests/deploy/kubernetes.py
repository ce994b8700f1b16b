"""A real Kubernetes API server on loopback, and a stand-in for the node that it does not have."""

import base64
import json
import secrets
import socket
import subprocess
from pathlib import Path

from tests.deploy.images import public_image
from tests.support.servers import HOST, _Server, find_program, free_port


class Etcd(_Server):
    def _command(self):
        clients, peers = f"http://{HOST}:{self.port}", f"http://{HOST}:{free_port()}"
        return [
            find_program("etcd"), f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ]  # fmt: skip

    def _answers(self):
        socket.create_connection((HOST, self.port), timeout=1).close()
        return True


class ApiServer(_Server):
    def __init__(self, folder, etcd):
        super().__init__(folder)
        self._etcd, self._token = etcd, secrets.token_hex(16)

    def kubectl(self, *words, text=None, check=True):
        login = [
            f"--server=https://{HOST}:{self.port}", f"--token={self._token}", "--namespace=mqrl",
            f"--certificate-authority={self._data}/apiserver.crt",
        ]  # fmt: skip
        done = subprocess.run(
            [find_program("kubectl"), *login, *map(str, words)],
            input=text, env={"HOME": str(self.folder)}, capture_output=True, text=True,
        )  # fmt: skip
        assert done.returncode == 0 or not check, done.stderr
        return done

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--output=json").stdout)

    def _command(self):
        key, tokens = self._data / "accounts.key", self._data / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        return [
            find_program("kube-apiserver"), f"--etcd-servers=http://{HOST}:{self._etcd.port}",
            f"--bind-address={HOST}", f"--advertise-address={HOST}", f"--secure-port={self.port}",
            f"--cert-dir={self._data}", f"--token-auth-file={tokens}", "--authorization-mode=RBAC",
            f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test", "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=ServiceAccount",  # no controller is there to make the default one
        ]  # fmt: skip

    def _answers(self):
        return self.kubectl("get", "--raw=/readyz", check=False).returncode == 0


class Node:
    """Runs a workload's pod as the API server holds it, with its settings, volumes and Services' names."""

    def __init__(self, api, engine, images):
        self._engine, self._images = engine, images
        found = api.get("deployments,statefulsets,jobs,services,secrets,configmaps")["items"]
        self._objects = {(item["kind"], item["metadata"]["name"]): item for item in found}
        self.templates = {
            name: item["spec"]["template"]
            for (_, name), item in self._objects.items()
            if "template" in item.get("spec", {})
        }

    def start(self, name):
        pod, labels = self.templates[name]["spec"], self.templates[name]["metadata"]["labels"]
        (container,) = pod["containers"]
        own = container["image"].partition("/mqrl-")[2].partition(":")[0]
        image = self._images[own] if own else public_image(container["image"])
        env = {}
        for source in container.get("envFrom", []):
            env |= self._data("Secret", source["secretRef"]["name"])
        for setting in container.get("env", []):
            secret = setting.get("valueFrom", {}).get("secretKeyRef")
            env[setting["name"]] = (
                self._data("Secret", secret["name"])[secret["key"]] if secret else setting["value"]
            )
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        mounts = {
            m["mountPath"]: self._volume(name, m["name"], volumes.get(m["name"], {}))
            for m in container["volumeMounts"]
        }
        services = [
            service for (kind, service), item in self._objects.items()
            if kind == "Service" and item["spec"]["selector"].items() <= labels.items()
        ]  # fmt: skip
        words = [*container.get("command", image.entrypoint), *container["args"]]
        return self._engine.start(
            name, image, words, env, mounts, [*services, *(f"{s}.mqrl.svc" for s in services)]
        )

    def port(self, name, port):
        """The number of a container's port, which may be given by name."""
        ports = self.templates[name]["spec"]["containers"][0]["ports"]
        return next(p["containerPort"] for p in ports if port in (p["name"], p["containerPort"]))

    def service_port(self, service, port):
        """Where a Service sends that port. Each is named after its workload."""
        (target,) = (
            p["targetPort"] for p in self._objects["Service", service]["spec"]["ports"] if p["port"] == port
        )
        return self.port(service, target)

    def passes(self, container, probe):
        check = self.templates[container.name]["spec"]["containers"][0][probe]
        if page := check.get("httpGet"):
            return container.get(self.port(container.name, page["port"]), page["path"])[0] == 200
        with self._engine.network.inside(), socket.socket() as caller:
            return (
                caller.connect_ex(
                    (container.host.address, self.port(container.name, check["tcpSocket"]["port"]))
                )
                == 0
            )

    def _data(self, kind, name):
        data = self._objects[kind, name]["data"]
        return {
            key: base64.b64decode(value).decode() if kind == "Secret" else value
            for key, value in data.items()
        }

    def _volume(self, workload, name, volume):
        folder, _ = self._engine.volume(f"{workload}-{name}-{len(self._engine.containers)}")
        if "secret" in volume:
            files = self._data("Secret", volume["secret"]["secretName"])
        elif "configMap" in volume:
            files = self._data("ConfigMap", volume["configMap"]["name"])
        else:
            return folder, True
        for file, text in files.items():
            Path(folder, file).write_text(text)
        return folder, False
