"""What a failed S3 request means: its cause, its fix, and whether waiting can end it."""

from collections.abc import Collection

import urllib3.exceptions
from botocore import exceptions
from botocore.parsers import ResponseParserError

from mqrl.errors import Refused, Unavailable

# ValueError is how botocore refuses a malformed endpoint; urllib3's errors escape while a body streams.
FAILURES = (
    exceptions.BotoCoreError,
    exceptions.ClientError,
    ResponseParserError,
    urllib3.exceptions.HTTPError,
    OSError,
    ValueError,
)

# These come with a status in the 400s, and yet the same request may succeed the next time.
_PASSING_STATUSES = (408, 409, 423, 429, 499)
_PASSING_CODES = (
    "BadDigest",
    "IncompleteBody",
    "InvalidPart",
    "NoSuchUpload",
    "RequestTimeout",
    "SlowDown",
    "XAmzContentSHA256Mismatch",
)
_RIGHTS = {"write": "s3:PutObject", "read": "s3:GetObject", "delete": "s3:DeleteObject"}
_SET_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_CHECK_SERVER = "Check that the server is up and that AWS_ENDPOINT_URL names it"


def explain(error: Exception, failure: str, verb: str, granted: Collection[str]) -> Unavailable:
    """Builds the error to raise. `granted` holds the verbs that the server has carried out before."""
    message = f"{failure}: {_cause_and_fix(error, verb)}."
    match error:
        case exceptions.ClientError() if is_outage(error):
            return Unavailable(message)
        case exceptions.ClientError() if _is_too_large(error) or _status(error) == 501:
            return Refused(message)
        # A proxy in front of a server that is restarting answers with a bare status, often 404.
        case exceptions.ClientError() if granted and _status(error) == 404 and not _has_s3_code(error):
            return Unavailable(message)
        case exceptions.SSLError() if "CERTIFICATE_VERIFY_FAILED" not in str(error):
            return Unavailable(message)
        # Rights are given verb by verb, so keys that may read say nothing about writing.
        case exceptions.ClientError() if _code(error) == "AccessDenied" or _status(error) == 405:
            return Refused.for_now(message, worked_before=verb in granted)
        case (
            exceptions.ClientError()
            | exceptions.NoCredentialsError()
            | exceptions.PartialCredentialsError()
            | exceptions.ProfileNotFound()
            | exceptions.SSLError()
            | ValueError()
        ):
            return Refused.for_now(message, worked_before=bool(granted) or _has_expired(error))
        case _:
            return Unavailable(message)


def is_outage(error: exceptions.ClientError) -> bool:
    """Returns whether the server is failing, busy or full, rather than against the request."""
    status, code = _status(error), _code(error)
    passing = status in _PASSING_STATUSES or code in _PASSING_CODES or "Throttl" in code or _is_full(error)
    return passing or (status >= 500 and status != 501) or status < 300  # an upload can fail after its 200


def is_absent_key(error: exceptions.ClientError) -> bool:
    return _status(error) == 404 and _code(error) != "NoSuchBucket"


def is_about_credentials(error: Exception) -> bool:
    if isinstance(error, exceptions.ClientError):
        return _status(error) in (401, 403) or _has_expired(error)
    return isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError)


def _status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _code(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _has_s3_code(error: exceptions.ClientError) -> bool:
    return _code(error) not in ("", str(_status(error)))


def _has_expired(error: Exception) -> bool:
    return isinstance(error, exceptions.ClientError) and _code(error) in ("ExpiredToken", "InvalidToken")


def _is_full(error: exceptions.ClientError) -> bool:
    return _status(error) == 507 or "Quota" in _code(error)


def _is_too_large(error: exceptions.ClientError) -> bool:
    return _status(error) == 413 or _code(error) == "EntityTooLarge"


def _cause_and_fix(error: Exception, verb: str) -> str:
    match error:
        case exceptions.ClientError():
            return _cause_and_fix_of_reply(error, verb)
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


def _cause_and_fix_of_reply(error: exceptions.ClientError, verb: str) -> str:
    code, status = _code(error), _status(error)
    if code == "NoSuchBucket":
        return "the bucket does not exist. Create it, or correct its name"
    if code == "RequestTimeTooSkewed":
        return "this machine's clock is too far from the server's. Set the clock"
    if _is_full(error):
        return f"it is full ({code}). Free some space or raise the quota"
    if _is_too_large(error):
        return f"the request is too large ({code}). Let the server, and any proxy before it, take 70 MB"
    if is_about_credentials(error):
        right = _RIGHTS.get(verb, "s3:ListBucket")
        return f"the credentials were refused ({code}). {_SET_KEYS}, with the right {right} on this bucket"
    if status in (405, 501):
        return f"it does not offer this request ({code}). Use a server with the S3 API and multipart uploads"
    if is_outage(error):
        return f"the server failed with HTTP {status} ({code}). If it goes on, see the server's log"
    return f"the server answered HTTP {status} ({code}). Check AWS_ENDPOINT_URL and AWS_DEFAULT_REGION"
