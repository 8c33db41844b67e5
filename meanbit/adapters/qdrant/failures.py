"""What a failed request means, over REST or gRPC."""

import grpc  # type: ignore[import-untyped]
from qdrant_client.common.client_exceptions import ResourceExhaustedResponse
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

_UNANSWERED = TimeoutError, ConnectionError, ResponseHandlingException, ResourceExhaustedResponse
_STATUS_OF_CODE = {
    "INVALID_ARGUMENT": 400,
    "PERMISSION_DENIED": 403,
    "DEADLINE_EXCEEDED": 408,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNKNOWN": 502,
    "CANCELLED": 502,
    "UNAVAILABLE": 503,
}


def is_transient(error: BaseException) -> bool:
    """Whether waiting, or a smaller batch, may help. A cluster gives 500 as it loses a node."""
    status, text = _reply(error)
    return is_overload(error) or is_too_large(error) or status == 500 or "limit exceeded" in text


def is_overload(error: BaseException) -> bool:
    """Whether the server is too slow or out of reach, so that more requests would not help."""
    status, text = _reply(error)
    slow = "timeout" in text or "timed out" in text
    return slow or status in (408, 429, 502, 503, 504) or isinstance(error, _UNANSWERED)


def is_refusal(error: BaseException) -> bool:
    """Whether the server may take another request for the same thing."""
    return _reply(error)[0] in (400, 500) and not is_overload(error)


def is_too_large(error: BaseException) -> bool:
    status, text = _reply(error)
    return status == 413 or "larger than allowed" in text


def is_forbidden(error: BaseException) -> bool:
    return _reply(error)[0] == 403


def _reply(error: BaseException) -> tuple[int | None, str]:
    if isinstance(error, UnexpectedResponse):
        return error.status_code, error.content.decode(errors="replace").lower()
    if isinstance(error, grpc.RpcError) and hasattr(error, "code"):
        return _STATUS_OF_CODE.get(error.code().name), (error.details() or "").lower()
    return None, ""
