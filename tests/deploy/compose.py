"""A copy of deploy/, set up as the guide says, and its compose services as compose itself reads them."""

import json
import os
import shutil
import stat
import subprocess
from pathlib import Path

from tests.deploy.images import DEPLOY, public_image
from tests.support.servers import find_program

RUN = "cartpole"


def fresh_copy(root):
    return Path(shutil.copytree(DEPLOY, root / "deploy", ignore=shutil.ignore_patterns(".env", "secrets")))


def make_secrets(folder, *words):
    return subprocess.run([folder / "make-secrets.sh", *words], capture_output=True, text=True)


def passwords(folder):
    return dict(line.split("=", 1) for line in (folder / ".env").read_text().splitlines())


def compose(folder, *words):
    env = {"PATH": os.defpath, "HOME": str(folder)}
    return subprocess.run(
        [find_program("docker-compose"), *words], cwd=folder, env=env, capture_output=True, text=True
    )


def model(folder, *words):
    done = compose(folder, *words, "--profile", "*", "config", "--format", "json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


class Compose:
    def __init__(self, folder, engine, images):
        self.folder, self.engine, self._images = folder, engine, images
        self._model = model(folder)
        self.services = self._model["services"]
        self.containers = {}  # the first of each service

    def up(self, *names):
        for name in names:
            if name not in self.containers:
                self._await_dependencies(name)
                self.containers[name] = self.replica(name)
        return self.containers[names[-1]]

    def replica(self, name):
        return self._start(name, self.services[name].get("command"), known_as=[name])

    def run(self, name, *command):
        """`docker compose run --no-deps`"""
        return self._start(name, list(command), known_as=[])

    def await_health(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        words = ["sh", "-c", *words] if kind == "CMD-SHELL" else words
        self.containers[name].until(lambda: self.containers[name].succeeds(*words), "health")

    def _await_dependencies(self, name):
        for other, need in sorted(self.services[name].get("depends_on", {}).items(), reverse=True):
            container = self.up(other)
            if need["condition"] == "service_completed_successfully":
                container.ends()
            elif need["condition"] == "service_healthy":
                self.await_health(other)

    def _start(self, name, command, known_as):
        service = self.services[name]
        image = (
            self._images[service["build"]["target"]] if "build" in service else public_image(service["image"])
        )
        scratch = service.get("tmpfs", []) if service.get("read_only") else ["/tmp"]
        mounts = {path.partition(":")[0]: self.engine.volume() for path in scratch}
        for volume in service.get("volumes", []):
            named = volume["type"] == "volume"
            mounts[volume["target"]] = (
                self.engine.volume(volume["source"]) if named else _shared(volume["source"])
            )
        for secret in service.get("secrets", []):
            mounts[secret["target"]] = _shared(self._model["secrets"][secret["source"]]["file"])
        words = [*(service.get("entrypoint") or image.entrypoint), *(command or image.command)]
        return self.engine.start(name, image, words, service.get("environment", {}), mounts, known_as)


def _shared(path):
    if "secrets" in Path(path).parts:
        assert Path(path).stat().st_mode & stat.S_IROTH, f"a container's user could not read {path}"
    return Path(path), False
