"""Runs what a manifest says as plain processes: each on a host of its own, with only its own settings."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil

from tests.deploy.images import sandbox
from tests.deploy.network import SWITCH, Network
from tests.support.scraping import get
from tests.support.servers import wait_until

PATIENCE_S = 170

_SIMULATOR = """
import sys
from mqrl.gateway.client import Client

with Client(sys.argv[1], sys.argv[2]) as gateway:
    episode = gateway.open([0.0] * 4)
    episode.close([0.0] * 4, 1.0, terminated=True)
    print(episode.version)
"""


class Container:
    def __init__(self, engine, name, host, image, words, env, mounts):
        self.name, self.host, self._engine = name, host, engine
        self._files = engine.root / f"{name}-{host.link}"
        self._env = image.env | env
        user, group = image.user.split(":")
        resolver = {os.path.realpath("/etc/resolv.conf"): (engine.root / "resolv.conf", False)}
        identity = ["--unshare-user", "--uid", user, "--gid", group, "--unshare-uts", "--hostname", name]
        self._sandbox = sandbox(image.mounts | mounts | resolver, image.folder, *identity)
        with self._file("out").open("wb") as out, self._file("err").open("wb") as err:
            self.process = self._spawn(words, stdout=out, stderr=err)

    @property
    def log(self):
        return self._file("err").read_text(errors="replace")

    @property
    def output(self):
        return self._file("out").read_text(errors="replace")

    @property
    def json(self):
        return json.loads(self.output)

    def succeeds(self, *words):
        """Runs another command with its network, settings and mounts."""
        return self._spawn(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait(60) == 0

    def get(self, port, path):
        """From outside. The status is None while nothing listens."""
        with self._engine.network.inside(), contextlib.suppress(ConnectionError):
            return get(f"http://{self.host.address}:{port}{path}")
        return None, ""

    def until(self, condition, what):
        def met():
            ended, value = self.process.poll() is not None, condition()
            assert value or not ended, f"{self.name} ended before {what}:\n{self.log[-3000:]}"
            return value

        return wait_until(met, PATIENCE_S, f"{what} at {self.name}")

    def ends(self, timeout_s=PATIENCE_S):
        assert self.process.wait(timeout_s) == 0, f"{self.name}:\n{self.log[-3000:]}"
        return self

    def terminate(self):
        """SIGTERM, to the command alone. Above it are bubblewrap and its reaper."""
        psutil.Process(self.process.pid).children()[0].children()[0].terminate()

    def _spawn(self, words, **streams):
        with self._engine.network.inside(self.host):
            return subprocess.Popen(
                [*self._sandbox, *words], env=self._env, stdin=subprocess.DEVNULL, **streams
            )

    def _file(self, suffix):
        return self._files.with_suffix(f".{suffix}")


class Engine:
    def __init__(self, root: Path):
        self.root, self.network, self.containers = root, Network(), []
        root.mkdir(exist_ok=True)
        (root / "resolv.conf").write_text(f"nameserver {SWITCH}\n")

    def __enter__(self):
        self.network.__enter__()
        return self

    def __exit__(self, *_):
        for container in self.containers:
            container.process.kill()  # and with it, everything in its namespace
            container.process.wait()
            print(f"--- {container.name}\n{container.log[-1500:]}")
        self.network.__exit__()

    def start(self, name, image, words, env, mounts, known_as=()):
        self.containers.append(Container(self, name, self.network.add(*known_as), image, words, env, mounts))
        return self.containers[-1]

    def volume(self, name=None):
        folder = self.root / "volumes" / (name or f"scratch-{len(self.containers)}")
        folder.mkdir(parents=True, exist_ok=True)
        return folder, True

    def simulate(self, image, address, keys):
        """A simulator on another host plays a step through a gateway. It gives the version that acted."""
        words = ["python", "-c", _SIMULATOR, address, "/keys/client.key"]
        return int(self.start("simulator", image, words, {}, {"/keys": (keys, False)}).ends().output)
