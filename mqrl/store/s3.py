"""A store in an S3 bucket, on AWS or on any compatible server."""

import base64
import hashlib
import io
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, cast

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import ClientError

from mqrl.errors import Missing
from mqrl.store.backend import checked_folder, checked_key, is_key
from mqrl.store.s3_errors import FAILURES, explain, is_about_credentials, is_absent_key, is_outage

if TYPE_CHECKING:
    from botocore.awsrequest import AWSRequest
    from types_boto3_s3 import S3Client

_TRANSFER = Config(
    connect_timeout=3,
    read_timeout=10,
    # The second attempt covers a pooled connection that the server has closed.
    retries={"mode": "standard", "total_max_attempts": 2},
    # Many compatible servers reject boto3's default checksums, and objects carry their own SHA-256.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_PROBE = _TRANSFER.merge(Config(read_timeout=3, retries={"mode": "standard", "total_max_attempts": 1}))

PART_BYTES = 64 << 20  # a larger object goes up in parts, since one PUT holds 5 GB at most
ABANDONED_AFTER_S = 3600.0  # an upload in parts that is this old has lost its writer
_DELETE_BATCH = 1000  # the most keys that S3 takes in one request


class S3Store:
    """Keeps objects under a prefix of a bucket. The endpoint and the keys come from the AWS settings."""

    path = None

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._root = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".removesuffix("/")
        self._lock = threading.Lock()
        self._clients: dict[Config, S3Client] = {}
        self._granted: set[str] = set()  # the verbs that the server has carried out for this process
        self._deletes_in_batches = True

    def put(self, key: str, data: bytes | memoryview) -> None:
        name = self._root + checked_key(key)
        body = bytes(data)
        with self._client_to(f"write {key} to") as client:
            if len(body) <= PART_BYTES:
                client.put_object(Bucket=self._bucket, Key=name, Body=body)
                return
            self._abort_abandoned_uploads(client, key)
            parts = TransferConfig(PART_BYTES, 4, PART_BYTES, preferred_transfer_client="classic")
            client.upload_fileobj(io.BytesIO(body), self._bucket, name, Config=parts)

    def get(self, key: str) -> bytes:
        name = self._root + checked_key(key)
        with self._client_to(f"read {key} from") as client:
            try:
                reply = client.get_object(Bucket=self._bucket, Key=name)
            except client.exceptions.NoSuchKey:
                raise Missing(f"The store {self.url} has no {key}.") from None
            with closing(reply["Body"]) as body:
                return body.read()

    def keys(self, prefix: str) -> list[str]:
        folder = self._root + checked_folder(prefix)
        with self._client_to("list") as client:
            pages = client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=folder)
            return self._own_keys(item["Key"] for page in pages for item in page.get("Contents", []))

    def folders(self) -> list[str]:
        with self._client_to("list") as client:
            paginator = client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._bucket, Prefix=self._root, Delimiter="/")
            return self._own_keys(
                item["Prefix"].removesuffix("/") for page in pages for item in page.get("CommonPrefixes", [])
            )

    def delete(self, keys: Iterable[str]) -> None:
        checked = [checked_key(key) for key in keys]
        for first in range(0, len(checked), _DELETE_BATCH):
            for key in self._delete_batch(checked[first : first + _DELETE_BATCH]):
                with self._client_to(f"delete {key} from") as client:
                    try:
                        client.delete_object(Bucket=self._bucket, Key=self._root + key)
                    except ClientError as error:
                        if not is_absent_key(error):  # which Google Cloud Storage reports, and AWS does not
                            raise

    def check(self) -> None:
        # A listing, because a reply to HEAD gives no cause, and a collector's keys may be read-only.
        with self._client_to("reach", _PROBE) as client:
            client.list_objects_v2(Bucket=self._bucket, Prefix=self._root, MaxKeys=1)

    def _delete_batch(self, keys: list[str]) -> list[str]:
        """Deletes the keys in one request if the server can. Returns those to delete one at a time."""
        if len(keys) == 1 or not self._deletes_in_batches:
            return keys
        with self._client_to("delete from", grants=False) as client:
            try:
                reply = client.delete_objects(
                    Bucket=self._bucket,
                    Delete={"Objects": [{"Key": self._root + key} for key in keys], "Quiet": True},
                )
            except ClientError as error:
                self._deletes_in_batches = is_outage(error) or is_about_credentials(error)
                return keys
        if not (left := [error["Key"].removeprefix(self._root) for error in reply.get("Errors", [])]):
            self._granted.add("delete")
        return left

    def _abort_abandoned_uploads(self, client: "S3Client", key: str) -> None:
        """Frees the parts that the run's killed writers left, which are billed though no listing has them."""
        run = self._root + key.partition("/")[0] + "/"
        with suppress(ClientError):  # it takes two rights that nothing else needs
            for upload in client.list_multipart_uploads(Bucket=self._bucket, Prefix=run).get("Uploads", []):
                if time.time() - upload["Initiated"].timestamp() > ABANDONED_AFTER_S:
                    client.abort_multipart_upload(
                        Bucket=self._bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def _own_keys(self, names: Iterable[str]) -> list[str]:
        """Turns S3's names into keys, less any that `put` cannot have written, such as folder markers."""
        return sorted(filter(is_key, (name.removeprefix(self._root) for name in names)))

    @contextmanager
    def _client_to(
        self, action: str, config: Config = _TRANSFER, *, grants: bool = True
    ) -> Iterator["S3Client"]:
        """Yields a client, and explains any failure as one to do `action`, which starts with its verb.

        If `grants`, a block that ends well proves that this process has the right to that verb.
        """
        client, verb = None, action.partition(" ")[0]
        try:
            with self._lock:
                if config not in self._clients:
                    # A session of its own: boto3's default one is not thread-safe.
                    self._clients[config] = boto3.Session().client("s3", config=config)
                    self._clients[config].meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
                client = self._clients[config]
            yield client
        except Missing:
            self._granted.add(verb)
            raise
        except FAILURES as error:
            if is_about_credentials(error):
                # A client keeps the keys it was made with, so a retry would never see renewed ones.
                with self._lock:
                    self._clients.clear()
            where = f" at {_without_credentials(client.meta.endpoint_url)}" if client else ""
            # Not chained, and never quoted: botocore's messages can hold keys and whole URLs.
            failure = f"Cannot {action} the store {self.url}{where}"
            raise explain(error, failure, verb, self._granted) from None
        if grants:
            self._granted.add(verb)


def _add_md5(request: "AWSRequest", **_: object) -> None:
    """Adds Content-MD5, which servers that predate boto3's CRC-32 checksums demand of a batch of deletes."""
    digest = hashlib.md5(cast(bytes, request.body), usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _without_credentials(endpoint: str) -> str:
    scheme, _, rest = endpoint.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
