import functools
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.garbage import pytest_collection, pytest_runtest_protocol  # noqa: F401
from tests.support.scheduling import pytest_collection_modifyitems, pytest_xdist_auto_num_workers  # noqa: F401
from tests.support.servers import Minio, MissingServer, Moto, RedisServer

CLEAN_UP_S = 120
_handle = signal.signal  # which a test may have replaced until its clean-up is over

# Done at import, so that no test or child process can reach the developer's own runs or cloud account.
for name in [
    name for name in os.environ if name.startswith(("MQRL_", "AWS_", "MLFLOW_", "SLURM_", "WANDB_"))
]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    BOTO_CONFIG=os.devnull,
    OPENBLAS_NUM_THREADS="1",  # NumPy would start a thread a core in every process, and they spin
    ORT_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    PATH=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
)

# Tests start hundreds of processes, and each would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def _skip_slow_test_without_its_server(item):
    try:
        return (yield)
    except MissingServer as error:
        if item.get_closest_marker("slow") and not os.environ.get("CI"):
            pytest.skip(str(error))
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _skip_slow_test_without_its_server(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _skip_slow_test_without_its_server(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """pytest-timeout stops its clock when a test fails, and a hung test tends to hang in its clean-up too."""
    before = _handle(signal.SIGALRM, lambda *_: pytest.fail("The test's clean-up hangs."))
    signal.setitimer(signal.ITIMER_REAL, CLEAN_UP_S, CLEAN_UP_S)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _handle(signal.SIGALRM, before)


@pytest.fixture
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture
def new_rig(redis_url, tmp_path_factory, monkeypatch):
    from tests.support.rig import rigs  # after the environment is cleaned, and only for tests that need it

    with rigs(tmp_path_factory, monkeypatch) as make:
        yield lambda settings=None, url=redis_url: make(url, settings)


@pytest.fixture
def shell(tmp_path):
    from tests.support.shell import Shell

    with Shell(tmp_path) as shell:
        yield shell


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with Moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3_url(moto, monkeypatch):
    return _fresh_store_url(moto, monkeypatch)


@pytest.fixture
def minio_url(minio, monkeypatch):
    return _fresh_store_url(minio, monkeypatch)


def _fresh_store_url(server, monkeypatch):
    # An earlier test may have left the shared server frozen or dead.
    server.thaw()
    server.start()
    for name, value in server.env().items():
        monkeypatch.setenv(name, value)
    return f"s3://{server.bucket()}/runs"


@pytest.fixture(params=["ppo", "impala"])
def algo(request):
    return request.param


@pytest.fixture(params=["dqn", "rainbow", "ddpg", "td3", "sac"])
def replay_algo(request):
    return request.param


@pytest.fixture
def default_run(tmp_path, monkeypatch):
    from tests.support.small_runs import run_with_defaults

    monkeypatch.chdir(tmp_path)  # where a glitch leaves its file
    return run_with_defaults


@pytest.fixture
def champions_seen_at_once(monkeypatch):
    monkeypatch.setattr("mqrl.run.stored.champions.LOOK_EVERY_S", 0.0)


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    from tests.support.runs import command

    monkeypatch.chdir(tmp_path)
    return functools.partial(command, capfd)


@pytest.fixture(scope="session")
def docking(tmp_path_factory):
    """A store with the docking example, trained and then resumed. Tests only read it."""
    import mqrl
    from tests.support.runs import EXAMPLES

    store = tmp_path_factory.mktemp("docking")
    # The evaluator yields the CPU to everything else, so on a loaded machine it would only be waited for.
    settings = {"eval.enabled": False, "staleness.lockstep": True, "collector.envs": 32}
    settings |= {"collector.segment_steps": 32, "algo.batch_steps": 1024, "algo.lr": 1e-3}
    settings |= {"algo.epochs": 4, "algo.minibatches": 2}
    for steps in (20_000, 50_000):
        options = {"steps": steps, "collectors": 1, "settings": settings, "quiet": True}
        mqrl.train(EXAMPLES / "docking.toml", run="docking", store=store, **options)
    return store
