"""Real servers on loopback, which can be killed, frozen and cut off. Benchmarks use them too."""

import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Literal, Self, TypeVar

import redis
from prometheus_client.parser import text_string_to_metric_families
from redis.backoff import NoBackoff
from redis.retry import Retry

T = TypeVar("T")

HOST = "127.0.0.1"
_INSTALLED = Path(__file__).resolve().parents[2] / ".venv" / "servers" / "bin"

# Below those that the kernel hands out. Each of pytest-xdist's workers has its own.
_WORKER, _WORKERS = (os.environ.get(f"PYTEST_XDIST_{name}") for name in ("WORKER", "WORKER_COUNT"))
_OWN_PORTS = range(10_000 + int((_WORKER or "gw0").removeprefix("gw")), 32_000, int(_WORKERS or 1))
_PORTS = itertools.cycle(random.sample(_OWN_PORTS, len(_OWN_PORTS)))


class MissingServer(Exception):
    pass


def wait_until(
    condition: Callable[[], T | None],
    timeout_s: float = 30,
    what: str = "the condition",
    pause_s: float = 0.05,
) -> T:
    """Poll until the condition gives a truthy value, and return that. `pause_s` is the longest pause."""
    deadline = time.monotonic() + timeout_s
    next_pause_s = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout_s:g} s in vain for {what}.")
        time.sleep(next_pause_s)
        next_pause_s = min(next_pause_s * 1.5, pause_s)
    return value


def free_port() -> int:
    """Returns a port that no other worker's server will take, not even while its own is down."""
    while True:
        with suppress(OSError), socket.create_server((HOST, port := next(_PORTS))):
            return port


@cache
def find_server(kind: Literal["redis", "valkey", "minio"]) -> str:
    """The path of that server's program, or `MissingServer`."""
    program = "minio" if kind == "minio" else f"{kind}-server"
    for folder in (_INSTALLED, Path(sys.executable).parent, *os.get_exec_path()):
        if found := shutil.which(program, path=folder):
            version = subprocess.run([found, "--version"], capture_output=True, text=True).stdout
            # Valkey installs itself as redis-server too.
            if version and (kind != "redis" or version.startswith("Redis")):
                return found
    raise MissingServer(f"{program} is not installed; `make servers` gets it.")


def find_program(name: str) -> str:
    """The path of any other program that `make servers` gets, or `MissingServer`."""
    for folder in (*sorted(_INSTALLED.parent.glob("*/bin")), *os.get_exec_path()):
        if found := shutil.which(name, path=folder):
            return found
    raise MissingServer(f"{name} is not installed; `make servers` gets it.")


class _Server:
    """One server process that keeps its port through restarts."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        self.port = free_port()
        self._data = self.folder / f"data-{self.port}"
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def pid(self) -> int:
        assert self._process, "the server has not been started"
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> Self:
        """Start it unless it is alive, and wait until it answers."""
        if self.alive:
            return self
        self._data.mkdir(parents=True, exist_ok=True)
        log = self.folder / f"server-{self.port}.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                self._command(),
                cwd=self._data,
                env=os.environ | self._settings(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

        def is_up() -> bool:
            if not self.alive:
                raise RuntimeError(f"The server exited at start:\n{log.read_text()[-2000:]}")
            with suppress(OSError, HTTPException):
                return self._answers()
            return False

        try:
            wait_until(is_up, 60, f"the server that logs to {log}")
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def restart(self, keep_data: bool) -> None:
        self.kill()
        if not keep_data:
            shutil.rmtree(self._data)
        self.start()

    def freeze(self) -> None:
        """Stop it with its connections open, as a hung machine would."""
        if self.alive:
            os.kill(self.pid, signal.SIGSTOP)

    def thaw(self) -> None:
        if self.alive:
            os.kill(self.pid, signal.SIGCONT)

    def _command(self) -> list[str]:
        raise NotImplementedError

    def _answers(self) -> bool:
        raise NotImplementedError

    def _settings(self) -> dict[str, str]:
        return {}


class RedisServer(_Server):
    """Valkey or Redis. `args` override the defaults; with `persist`, every write survives a kill."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        binary: str | os.PathLike[str] | None = None,
        args: Sequence[str] = (),
        persist: bool = False,
    ) -> None:
        super().__init__(folder)
        if binary is None:
            try:
                binary = find_server("valkey")
            except MissingServer:
                binary = find_server("redis")
        self.binary = os.fspath(binary)
        self.url = f"redis://{HOST}:{self.port}/0"
        self._args = args
        self._persist = persist

    def client(self, **options: object) -> redis.Redis:
        """A client that never retries, so that a test sees each failure."""
        defaults = {"protocol": 2, "socket_timeout": 10, "retry": Retry(NoBackoff(), 0)}
        return redis.Redis(HOST, self.port, **(defaults | options))

    def restart(self, keep_data: bool) -> None:
        if keep_data and not self._persist:
            raise ValueError("Only a server made with persist=True keeps its data through a kill.")
        super().restart(keep_data)

    def _command(self) -> list[str]:
        # A file rather than flags, because a Sentinel needs one to keep its state in.
        config = self._data / "redis.conf"
        if not config.exists():
            durability = "appendonly yes\nappendfsync always\n" if self._persist else ""
            config.write_text(f'bind {HOST}\nport {self.port}\nsave ""\n{durability}')
        return [self.binary, str(config), *map(str, self._args)]

    def _answers(self) -> bool:
        # A bare socket, because a refusal for want of a password also shows that the server is up.
        with socket.create_connection((HOST, self.port), timeout=1) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))


class _S3Server(_Server):
    _ready_path: str

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def env(self) -> dict[str, str]:
        """The variables that point boto3, and so mqrl, at this server."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self):
        import boto3

        env = self.env()
        session = boto3.Session(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"])
        return session.client("s3", env["AWS_DEFAULT_REGION"], endpoint_url=self.url)

    def bucket(self) -> str:
        """Make a fresh bucket and return its name."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        with closing(self.client()) as client:
            client.create_bucket(Bucket=name)
        return name

    def _answers(self) -> bool:
        with closing(HTTPConnection(HOST, self.port, timeout=5)) as connection:
            connection.request("GET", self._ready_path)
            return connection.getresponse().status == 200


class Moto(_S3Server):
    """An imitation of S3 that holds its data in memory and checks no credentials."""

    _ready_path = "/moto-api/"

    def _command(self) -> list[str]:
        return [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(self.port)]


class Minio(_S3Server):
    """A real S3 server."""

    # The "live" and "ready" paths answer before the storage does.
    _ready_path = "/minio/health/cluster"

    def _command(self) -> list[str]:
        addresses = ["--address", f"{HOST}:{self.port}", "--console-address", f"{HOST}:{free_port()}"]
        certificates = ["--certs-dir", str(self.folder / "certs")]
        return [find_server("minio"), "server", str(self._data), *addresses, *certificates, "--quiet"]

    def _settings(self) -> dict[str, str]:
        return {
            "MINIO_ROOT_USER": self.env()["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env()["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_PROMETHEUS_AUTH_TYPE": "public",
        }

    def requests(self) -> Counter[str]:
        """How many requests of each kind it has answered, by its own count."""
        with closing(HTTPConnection(HOST, self.port, timeout=30)) as connection:
            connection.request("GET", "/minio/metrics/v3/api/requests")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return Counter(
            {s.labels["name"]: int(s.value) for s in samples if s.name == "minio_api_requests_total"}
        )


class Mlflow(_Server):
    """MLflow's tracking server over SQLite. It is the application that `mlflow server` gives to gunicorn."""

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def _command(self) -> list[str]:
        return [
            sys.executable,
            "-m",
            "flask",
            "--app=mlflow.server",
            "run",
            f"--host={HOST}",
            f"--port={self.port}",
        ]

    def _settings(self) -> dict[str, str]:
        return {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{self._data}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": str(self._data / "artifacts"),
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }

    def _answers(self) -> bool:
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request("GET", "/api/2.0/mlflow/experiments/get?experiment_id=0")
            return connection.getresponse().status == 200


class Proxy:
    """Forwards its own `port` to another on loopback, as a network that a test can break."""

    def __init__(self, port: int) -> None:
        self._target = (HOST, port)
        self._listener = socket.create_server((HOST, 0))
        # Closing a socket does not wake a thread that is blocked accepting on it.
        self._listener.settimeout(0.1)
        self.port: int = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._open: set[socket.socket] = set()
        self._is_cut = False
        self._closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def cut(self) -> None:
        """Drop every connection, and each new one, until `mend`."""
        with self._lock:
            self._is_cut = True
            _shut_down(*self._open)

    def mend(self) -> None:
        self._is_cut = False

    def close(self) -> None:
        self._closed.set()
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def _accept(self) -> None:
        while not self._closed.is_set():
            with suppress(OSError):
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            with self._lock:
                if self._is_cut:
                    return
                self._open |= {client, server}
            replies = threading.Thread(target=_pump, args=(server, client), daemon=True)
            replies.start()
            _pump(client, server)
            replies.join()
            with self._lock:
                self._open -= {client, server}


def _pump(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
    _shut_down(source, sink)


def _shut_down(*connections: socket.socket) -> None:
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
