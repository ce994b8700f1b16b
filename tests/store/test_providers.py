"""The limits and habits of the S3 services that people rent."""

import time

import numpy as np
import pytest

from mqrl import errors
from mqrl.errors import MqrlError, Unavailable
from mqrl.run.retry import Retrier
from mqrl.store import open_store, s3
from tests.store.providers import in_front_of
from tests.support.shell import NO_EVALUATOR, balances, settings

KEYS = ["run/a", "run/b", "run/c"]


def like_google(method, path, _):
    """It has no batch of deletes, and reports a key that is already gone."""
    if method == "POST" and "?delete" in path:
        return 400, "InvalidArgument"
    return (404, "NoSuchKey") if method == "DELETE" and path.endswith("/gone") else None


def retried(action):
    return Retrier().retry("The store", action)


def test_a_key_that_is_already_gone_counts_as_deleted(s3_url, moto, monkeypatch):
    with in_front_of(moto, monkeypatch, like_google):
        store = open_store(s3_url)
        for key in KEYS:
            store.put(key, b"1")
        store.delete(["run/a", "run/gone", "run/b"])
        store.delete(["run/gone"])
        assert store.keys("run/") == ["run/c"]


@pytest.mark.slow
def test_many_keys_are_deleted_by_one_request(minio_url, minio):
    store = open_store(minio_url)
    for key in KEYS:
        store.put(key, b"1")
    before = minio.requests()
    store.delete([*KEYS, "run/gone"])
    assert store.keys("run/") == []
    assert (minio.requests() - before).keys() - {"ListObjectsV2", "PutObject"} == {"DeleteMultipleObjects"}


@pytest.mark.slow
def test_an_object_too_large_for_one_request_goes_up_in_parts(minio_url, minio, monkeypatch):
    def limited(method, path, size):
        return (400, "EntityTooLarge") if size > s3.PART_BYTES else None

    data, before = np.random.default_rng(0).bytes(2 * s3.PART_BYTES + 1), minio.requests()
    with in_front_of(minio, monkeypatch, limited):
        open_store(minio_url).put("run/large", memoryview(data))
        assert open_store(minio_url).get("run/large") == data
    assert (minio.requests() - before)["PutObjectPart"] == 3


@pytest.mark.slow
def test_an_upload_that_fails_part_way_leaves_nothing_and_is_tried_again(minio_url, minio, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    data, failing = bytes(11 << 20), True

    def flaky(method, path, _):
        return (503, "SlowDown") if failing and "partNumber=2" in path else None

    with in_front_of(minio, monkeypatch, flaky):
        store = open_store(minio_url)
        with pytest.raises(Unavailable, match="HTTP 503") as caught:
            store.put("run/large", data)
        assert type(caught.value) is Unavailable
        assert store.keys("run/") == []
        uploads = minio.client().list_multipart_uploads(
            Bucket=minio_url.split("/")[2], Prefix="runs/run/large"
        )
        assert not uploads.get("Uploads")
        failing = False
        store.put("run/large", data)
        assert store.get("run/large") == data


# On moto, because MinIO lists uploads only by their whole key, and removes old ones itself.
def test_the_parts_that_a_killed_writer_left_are_freed_once_they_are_old(s3_url, moto, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    client, bucket = moto.client(), s3_url.split("/")[2]
    for key in ("runs/run/killed", "runs/run2/theirs"):
        client.create_multipart_upload(Bucket=bucket, Key=key)
    age_s = time.time() - client.list_multipart_uploads(Bucket=bucket)["Uploads"][0]["Initiated"].timestamp()
    for old_after_s, left in ((age_s + 600, ["killed", "theirs"]), (age_s - 1, ["theirs"])):
        monkeypatch.setattr(s3, "ABANDONED_AFTER_S", old_after_s)
        open_store(s3_url).put("run/large", bytes(6 << 20))
        uploads = client.list_multipart_uploads(Bucket=bucket)["Uploads"]
        assert sorted(upload["Key"].rpartition("/")[2] for upload in uploads) == left


@pytest.mark.parametrize(
    ("status", "code", "fix"),
    [
        (400, "EntityTooLarge", "take 70 MB"),
        (413, "", "any proxy before it"),
        (501, "NotImplemented", "Use a server with the S3 API"),
        (403, "AccessDenied", "with the right s3:PutObject"),
        (403, "InvalidAccessKeyId", "Set AWS_ACCESS_KEY_ID"),
        (404, "NoSuchBucket", "Create it"),
        (400, "InvalidArgument", "AWS_DEFAULT_REGION"),
    ],
)
def test_a_permanent_refusal_ends_the_retries_and_names_its_fix(s3_url, moto, monkeypatch, status, code, fix):
    monkeypatch.setattr(errors, "RETRY_NEVER_GRANTED_S", 0.05)
    with in_front_of(moto, monkeypatch, lambda *_: (status, code)):
        store = open_store(s3_url)
        with pytest.raises(MqrlError, match=fix) as caught:
            retried(lambda: store.put("run/a", b"1"))
    assert not isinstance(caught.value, Unavailable)


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (503, "SlowDown"),
        (400, "RequestTimeout"),
        (409, "OperationAborted"),
        (403, "QuotaExceeded"),
        (404, ""),
    ],
)
def test_what_time_can_mend_is_waited_out(s3_url, moto, monkeypatch, status, code):
    for name in ("RETRY_NEVER_GRANTED_S", "RETRY_REVOKED_S"):
        monkeypatch.setattr(errors, name, 0)
    answers = [None, *[(status, code)] * 2]
    with in_front_of(moto, monkeypatch, lambda *_: answers.pop(0) if answers else None):
        store = open_store(s3_url)
        store.check()
        retried(lambda: store.put("run/a", b"1"))
        assert store.get("run/a") == b"1"


@pytest.mark.parametrize("code", ["AccessDenied", "InvalidAccessKeyId"])
def test_rights_that_are_taken_away_are_waited_for_but_not_for_ever(s3_url, moto, monkeypatch, code):
    monkeypatch.setattr(errors, "RETRY_NEVER_GRANTED_S", 0)
    answers = [None, *[(403, code)] * 3, None]
    with in_front_of(moto, monkeypatch, lambda *_: answers.pop(0) if answers else (403, code)):
        store = open_store(s3_url)
        store.put("run/a", b"1")
        retried(lambda: store.put("run/a", b"2"))
        monkeypatch.setattr(errors, "RETRY_REVOKED_S", 0.1)
        with pytest.raises(MqrlError, match="credentials were refused"):
            retried(lambda: store.put("run/a", b"3"))


@pytest.mark.slow
def test_a_run_that_cannot_save_ends_with_the_fix_and_resumes_with_every_step(
    shell, minio_url, minio, redis_url, monkeypatch
):
    def limited(method, path, _):
        return (413, "") if method == "PUT" and "/checkpoints/" in path and too_small else None

    shell.env |= {"MQRL_STORE": minio_url, "MQRL_REDIS": redis_url}
    with in_front_of(minio, monkeypatch, limited):
        too_small = False
        words = ("train", "CartPole-v1", "--run", "r", *NO_EVALUATOR, *settings("checkpoint.every_s=0.2"))
        shell.trains(refused := shell.start(*words))
        too_small = True
        refused.ends(1)
        assert ("take 70 MB" in refused.err, "Traceback" in refused.err) == (True, False)
        produced = shell.status()["steps"]["produced"]
        too_small = False
        status = shell.run(*words, "--steps", produced + 2000, "--json").json
    assert (balances(status), status["steps"]["lost"]) == (True, 0)
    assert status["steps"]["consumed"] >= produced > 0
