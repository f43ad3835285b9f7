"""The one error of a request to the API server, and the way to report it."""

import contextlib
from collections.abc import Container, Iterator
from http import HTTPStatus

import httpx2
from lightkube import ApiError

from nodetune.model.errors import NodetuneError

_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, OSError)


class RequestFailed(NodetuneError):
    """The API server refused a request, or gave no usable answer.

    `status` is that of a refusal, and else None. With `may_take_effect`, the request was sent and
    its outcome is unknown.
    """

    def __init__(
        self, cause: str, status: int | None = None, *, may_take_effect: bool = False
    ) -> None:
        super().__init__(cause)
        self.status, self.may_take_effect = status, may_take_effect


def has_status(error: BaseException, *statuses: int) -> bool:
    return isinstance(error, RequestFailed) and error.status in statuses


@contextlib.contextmanager
def asking(to: str, *, ignoring: Container[int | None] = ()) -> Iterator[None]:
    """Report a failed request as "cannot {to}". A status that is ignored only ends the block."""
    try:
        yield
    except RequestFailed as error:
        if error.status not in ignoring:
            raise NodetuneError(f"cannot {to}: {error}") from None


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Raise the errors of lightkube and of httpx2 again as RequestFailed."""
    try:
        yield
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        timed_out = status == HTTPStatus.GATEWAY_TIMEOUT
        raise RequestFailed(_reason(error.response), status, may_take_effect=timed_out) from None
    except (httpx2.HTTPError, OSError) as error:
        cause = str(error) or type(error).__name__
        raise RequestFailed(cause, may_take_effect=not isinstance(error, _NEVER_SENT)) from None
    except ValueError as error:
        raise RequestFailed(f"the answer is damaged: {error}", may_take_effect=True) from None


def _reason(refusal: httpx2.Response) -> str:
    message = ApiError(request=refusal.request, response=refusal).status.message
    if message and message != refusal.text:
        return message
    # A proxy answers with a page of its own, in place of a Status.
    return f"HTTP {refusal.status_code} {refusal.text[:200]}".strip()
