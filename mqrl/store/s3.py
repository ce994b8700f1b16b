"""A store in an S3 bucket, on AWS or on any compatible server."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

import boto3
import urllib3.exceptions
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from mqrl.errors import Unavailable
from mqrl.store.backend import Missing, checked_folder, checked_key, is_key

if TYPE_CHECKING:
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

# ValueError is how botocore refuses a malformed endpoint; urllib3's errors escape while a body streams.
_FAILURES = (
    exceptions.BotoCoreError,
    exceptions.ClientError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    OSError,
    ValueError,
)
_SET_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_CHECK_SERVER = "Check that the server is up and that AWS_ENDPOINT_URL names it"


class S3Store:
    path = None

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._root = f"{prefix}/" if prefix else ""
        self.url = f"s3://{bucket}/{prefix}".removesuffix("/")
        self._lock = threading.Lock()
        self._clients: dict[Config, S3Client] = {}

    def put(self, key: str, data: bytes | memoryview) -> None:
        name = self._root + checked_key(key)
        with self._client_to(f"write {key} to") as client:
            client.put_object(Bucket=self._bucket, Key=name, Body=bytes(data))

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
        # One by one: the batch call always carries a checksum, which not every server takes.
        for key in [checked_key(key) for key in keys]:
            with self._client_to(f"delete {key} from") as client:
                client.delete_object(Bucket=self._bucket, Key=self._root + key)

    def check(self) -> None:
        # A listing, because a reply to HEAD gives no cause, and a collector's keys may be read-only.
        with self._client_to("reach", _PROBE) as client:
            client.list_objects_v2(Bucket=self._bucket, Prefix=self._root, MaxKeys=1)

    def _own_keys(self, names: Iterable[str]) -> list[str]:
        """Leaves out what `put` cannot have written, such as a web console's folder markers."""
        return sorted(filter(is_key, (name.removeprefix(self._root) for name in names)))

    @contextmanager
    def _client_to(self, action: str, config: Config = _TRANSFER) -> Iterator["S3Client"]:
        client = None
        try:
            with self._lock:
                if config not in self._clients:
                    # A session of its own: boto3's default one is not thread-safe.
                    self._clients[config] = boto3.Session().client("s3", config=config)
                client = self._clients[config]
            yield client
        except _FAILURES as error:
            if _is_about_credentials(error):
                # A client keeps the keys it was made with, so a retry would never see renewed ones.
                with self._lock:
                    self._clients.clear()
            where = f" at {_without_credentials(client.meta.endpoint_url)}" if client else ""
            # Not chained, and never quoted: botocore's messages can hold keys and whole URLs.
            raise Unavailable(f"Cannot {action} the store {self.url}{where}: {_explain(error)}.") from None


def _without_credentials(endpoint: str) -> str:
    scheme, _, rest = endpoint.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def _status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _is_about_credentials(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        return _status(error) in (401, 403) or _code(error) in ("ExpiredToken", "InvalidToken")
    return isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError)


def _explain(error: Exception) -> str:
    """The cause and its fix."""
    match error:
        case exceptions.ClientError():
            return _explain_reply(error)
        case exceptions.NoCredentialsError() | exceptions.PartialCredentialsError():
            return f"no complete credentials were found. {_SET_KEYS}"
        case exceptions.ProfileNotFound():
            return "the AWS profile does not exist. Correct or unset AWS_PROFILE"
        case exceptions.SSLError():
            return "TLS failed. Check the endpoint's http or https, or name its authority in AWS_CA_BUNDLE"
        case exceptions.ConnectTimeoutError() | exceptions.ReadTimeoutError():
            return f"it did not answer in time. {_CHECK_SERVER}"
        case exceptions.ConnectionError() | exceptions.HTTPClientError() | exceptions.IncompleteReadError():
            return f"the connection failed. {_CHECK_SERVER}"
        case ValueError():
            return "an AWS setting is malformed. AWS_ENDPOINT_URL must look like http://host:9000"
        case _:
            return f"{type(error).__name__}. Check the server, AWS_ENDPOINT_URL and the other AWS settings"


def _explain_reply(error: exceptions.ClientError) -> str:
    code, status = _code(error), _status(error)
    if code == "NoSuchBucket":
        return "the bucket does not exist. Create it, or correct its name"
    if code == "RequestTimeTooSkewed":
        return "this machine's clock is too far from the server's. Set the clock"
    if status == 507 or "Quota" in code:
        return f"it is full ({code}). Free some space or raise the quota"
    if _is_about_credentials(error):
        return f"the credentials were refused ({code}). {_SET_KEYS}, with access to this bucket"
    if status >= 500 or status == 429:
        return f"the server failed with HTTP {status} ({code}). If it goes on, see the server's log"
    return f"the server answered HTTP {status} ({code}). Check AWS_ENDPOINT_URL and AWS_DEFAULT_REGION"
