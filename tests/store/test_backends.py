import errno
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from mqrl.errors import BadInput, Unavailable
from mqrl.store import Missing, open_store
from mqrl.store.directory import ABANDONED_AFTER_S
from tests.support.servers import HOST, Proxy, free_port

MINIO = pytest.param("minio_url", marks=pytest.mark.slow)
OPERATIONS = {
    "put": lambda store: store.put("run/a", b"1"),
    "get": lambda store: store.get("run/a"),
    "keys": lambda store: store.keys("run/"),
    "folders": lambda store: store.folders(),
    "delete": lambda store: store.delete(["run/a"]),
    "check": lambda store: store.check(),
}


@pytest.fixture
def directory_url(tmp_path):
    return tmp_path / "my runs"


@pytest.fixture(params=["directory_url", "s3_url", MINIO])
def store(request):
    return open_store(request.getfixturevalue(request.param))


def failure(operation, store):
    """Everything that the operation's failure could put in a log."""
    with pytest.raises(Unavailable) as caught:
        OPERATIONS[operation](store)
    return "".join(traceback.format_exception(caught.value, limit=0))


class TestEveryBackEnd:
    @pytest.mark.parametrize("size", [0, 1, 3_000_000])
    def test_an_object_comes_back_as_it_was_put(self, store, size):
        data = np.random.default_rng(0).bytes(size)
        store.put("run/versions/1", data)
        assert open_store(store.url).get("run/versions/1") == data

    def test_a_view_of_an_array_is_stored_as_its_bytes(self, store):
        array = np.arange(12, dtype=np.float32).reshape(3, 4)
        store.put("run/a", memoryview(array))
        assert store.get("run/a") == array.tobytes()

    def test_a_key_may_hold_spaces_signs_and_accents(self, store):
        key = "my run/é+%20&=#.json"
        store.put(key, b"1")
        assert (store.folders(), store.keys("my run/"), store.get(key)) == (["my run"], [key], b"1")

    @pytest.mark.parametrize("key", ["other/a", "run/b", "run", "run/a/below"])
    def test_an_absent_object_is_missing(self, store, key):
        store.put("run/a", b"1")
        with pytest.raises(Missing, match=key):
            store.get(key)

    def test_a_new_store_checks_out_and_stays_empty(self, store):
        store.check()
        assert store.keys("") == store.keys("run/") == store.folders() == []

    def test_a_listing_is_recursive_sorted_and_confined_to_its_folder(self, store):
        for key in ["run/v/2", "run/v/10/a", "run/v/1", "run/v2/1", "run-2/v/1", "loose"]:
            store.put(key, b"")
        assert store.keys("run/v/") == store.keys("run/v") == ["run/v/1", "run/v/10/a", "run/v/2"]
        assert store.folders() == ["run", "run-2"]
        assert len(store.keys("")) == 6

    def test_a_listing_goes_past_a_thousand_objects(self, store):
        keys = [f"run/{number:04}" for number in range(1005)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda key: store.put(key, b""), keys))
        assert store.keys("run/") == keys

    def test_deleting_ignores_absent_keys_and_a_folder_goes_with_its_last_object(self, store):
        store.put("old/v/1", b"")
        store.put("new/v/1", b"")
        store.delete(iter(["old/v/1", "old/v/2", "never/there", "new/v"]))
        assert (store.keys(""), store.folders()) == (["new/v/1"], ["new"])

    # Not on moto, which closes an object that is being read when another request overwrites it.
    @pytest.mark.parametrize("store", ["directory_url", MINIO], indirect=True)
    def test_readers_see_whole_objects_while_writers_overwrite(self, store):
        contents = [bytes([number]) * 200_000 for number in range(4)]

        def overwrite_and_read(data):
            for _ in range(10):
                store.put("run/a", data)
                assert store.get("run/a") in contents
                assert store.keys("run/") == ["run/a"]

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(overwrite_and_read, contents))
        store.put("run/a", b"last")
        assert store.get("run/a") == b"last"

    def test_keys_that_could_leave_the_root_are_refused(self, store):
        for key in ["../a", "run/../../a", "/a", "run//a", ".", "..\\a", "a\0", "run/.partial-1", "a" * 256]:
            for call in (store.get, store.keys, lambda k: store.put(k, b""), lambda k: store.delete([k])):
                with pytest.raises(BadInput, match="not a store key"):
                    call(key)


class TestOpening:
    @pytest.mark.parametrize(
        "form", ["my runs", "./my runs/", "~/my runs", "x/../my runs", "{}/my runs/", "FILE://{}/my%20runs"]
    )
    def test_every_form_of_a_path_names_the_same_directory(self, form, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        store = open_store(form.format(tmp_path))
        assert store.path == open_store(store.url).path == tmp_path / "my runs"
        assert list(tmp_path.iterdir()) == []

    @pytest.mark.parametrize(
        ("url", "normalised"),
        [("S3://bucket/A/b/", "s3://bucket/A/b"), ("s3://bucket/", "s3://bucket"), ("s3://b", "s3://b")],
    )
    def test_an_s3_url_is_normalised(self, url, normalised):
        assert (open_store(url).url, open_store(url).path) == (normalised, None)

    @pytest.mark.parametrize(
        ("url", "hint"),
        [
            ("", "empty"),
            ("  ", "empty"),
            ("gs://bucket/runs", "gs://"),
            ("https://me:hunter2@host/bucket", "AWS_ENDPOINT_URL"),
            ("s3://", "bucket name"),
            ("s3://localhost:9000/bucket", "AWS_ENDPOINT_URL"),
            ("s3://me:hunter2@bucket/runs", "credentials"),
            ("s3://me:hunter2/more@bucket/runs", "credentials"),
            ("s3://bucket/runs?secret=hunter2", "options"),
            ("s3://bucket/a/../b", "prefix"),
            (Path("s3://bucket/runs"), "two slashes"),
            ("file://runs/here", "absolute"),
        ],
    )
    def test_a_bad_url_is_refused_with_a_hint_and_no_secret(self, url, hint):
        with pytest.raises(BadInput, match=hint) as caught:
            open_store(url)
        assert "hunter2" not in str(caught.value)

    def test_a_directory_store_does_not_import_boto3(self, tmp_path):
        script = (
            "import sys, mqrl.store; mqrl.store.open_store('.').check(); assert 'boto3' not in sys.modules"
        )
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


class TestDirectory:
    def test_checking_creates_nothing(self, tmp_path):
        open_store(tmp_path / "not" / "yet").check()
        assert list(tmp_path.iterdir()) == []

    @pytest.mark.parametrize("path", ["file", "file/below"])
    def test_a_file_in_the_way_is_bad_input(self, tmp_path, path):
        (tmp_path / "file").touch()
        with pytest.raises(BadInput, match="is a file"):
            open_store(tmp_path / path).check()

    def test_a_link_to_a_disk_that_is_gone_is_unavailable(self, tmp_path):
        (tmp_path / "runs").symlink_to(tmp_path / "unmounted")
        for operation in ("check", "put"):
            assert "mounted" in failure(operation, open_store(tmp_path / "runs"))

    def test_a_full_disk_is_named_and_spares_the_old_object(self, tmp_path, monkeypatch):
        def fail(_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        store = open_store(tmp_path)
        store.put("run/a", b"old")
        monkeypatch.setattr(os, "fsync", fail)
        assert "Free some space" in failure("put", store)
        assert store.get("run/a") == b"old"
        assert list((tmp_path / "run").iterdir()) == [tmp_path / "run" / "a"]

    @pytest.mark.parametrize("operation", ["keys", "put"])
    def test_what_a_killed_writer_left_is_never_listed_and_goes_once_stale(self, tmp_path, operation):
        open_store(tmp_path).put("run/v/1", b"old")
        script = (
            "import os, mqrl.store; os.fsync = lambda _: os.kill(os.getpid(), 9);"
            "mqrl.store.open_store('.').put('run/v/1', b'new')"
        )
        assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL

        store = open_store(tmp_path)
        assert (store.keys("run/"), store.get("run/v/1")) == (["run/v/1"], b"old")
        (partial,) = (tmp_path / "run" / "v").glob(".*")
        os.utime(partial, (0, time.time() - ABANDONED_AFTER_S - 1))
        OPERATIONS[operation](store)
        assert not partial.exists()

    def test_a_put_survives_its_folder_being_pruned_by_a_delete(self, tmp_path):
        store = open_store(tmp_path)

        def churn(key):
            for _ in range(100):
                store.put(key, b"1")
                assert store.get(key) == b"1"
                store.delete([key])

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(churn, ["run/v/a", "run/v/b"]))


class TestS3:
    def test_stores_under_different_prefixes_are_apart(self, s3_url):
        open_store(s3_url).put("run/a", b"1")
        assert open_store(s3_url + "2").keys("") == open_store(s3_url[:-1]).keys("") == []
        assert open_store(s3_url.removesuffix("/runs")).keys("") == ["runs/run/a"]

    def test_folder_markers_are_not_objects(self, s3_url, moto):
        moto.client().put_object(Bucket=s3_url.split("/")[2], Key="runs/run/")
        assert open_store(s3_url).keys("run/") == []

    @pytest.mark.parametrize("operation", OPERATIONS)
    def test_an_absent_bucket_is_unavailable_rather_than_empty(self, s3_url, operation):
        assert "bucket does not exist" in failure(operation, open_store("s3://absent/runs"))

    def test_a_dead_endpoint_is_named_without_its_password(self, monkeypatch):
        address = f"{HOST}:{free_port()}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:hunter2@{address}")
        message = failure("check", open_store("s3://bucket/runs"))
        assert f"s3://bucket/runs at http://{address}" in message
        assert "hunter2" not in message

    def test_a_malformed_endpoint_is_explained(self, monkeypatch):
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"{HOST}:{free_port()}")
        assert "must look like" in failure("check", open_store("s3://bucket"))

    def test_a_hung_server_fails_the_check_within_seconds(self, s3_url, moto):
        moto.freeze()
        started = time.monotonic()
        message = failure("check", open_store(s3_url))
        moto.thaw()
        assert time.monotonic() - started < 8
        assert "did not answer in time" in message

    def test_the_same_store_works_again_after_the_network_returns(self, s3_url, moto, monkeypatch):
        with Proxy(moto.port) as proxy:
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{proxy.port}")
            store = open_store(s3_url)
            store.put("run/a", b"1")
            proxy.cut()
            assert "connection failed" in failure("get", store)
            proxy.mend()
            assert store.get("run/a") == b"1"

    def test_credentials_that_arrive_late_are_picked_up(self, s3_url, monkeypatch):
        store = open_store(s3_url)
        with monkeypatch.context() as patch:
            patch.delenv("AWS_ACCESS_KEY_ID")
            patch.delenv("AWS_SECRET_ACCESS_KEY")
            assert "Set AWS_ACCESS_KEY_ID" in failure("put", store)
        store.put("run/a", b"1")

    @pytest.mark.parametrize(
        ("status", "promised_bytes", "cause"),
        [(503, 0, "HTTP 503"), (507, 0, "is full"), (404, 0, "HTTP 404"), (200, 100, "connection failed")],
    )
    def test_a_failing_or_truncated_reply_is_unavailable(self, status, promised_bytes, cause, monkeypatch):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                self.send_header("Content-Length", str(promised_bytes))
                self.end_headers()

        with HTTPServer((HOST, 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{server.server_port}")
            assert cause in failure("get", open_store("s3://bucket"))
            server.shutdown()

    @pytest.mark.slow
    def test_a_wrong_secret_is_refused_and_not_repeated(self, minio_url, monkeypatch):
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2-hunter2")
        for operation in OPERATIONS:
            message = failure(operation, open_store(minio_url))
            assert "credentials were refused" in message
            assert "hunter2" not in message

    @pytest.mark.slow
    def test_objects_outlive_a_killed_server(self, minio_url, minio):
        store = open_store(minio_url)
        store.put("run/a", b"1")
        minio.kill()
        assert "connection failed" in failure("get", store)
        minio.restart(keep_data=True)
        assert store.get("run/a") == b"1"
