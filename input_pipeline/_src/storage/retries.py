"""Which faults of storage pass by themselves, how long to wait for that, and what to say of those that do not."""

import errno
import random
import re
from collections.abc import Iterator

from ..base import describe

LISTING_PATIENCE_S = 60
DISK_PATIENCE_S = 20
UNAUTHORIZED_PAUSES_S = (
    0.5,
    1.5,
    3.0,
    5.0,
)  # A token that has just expired or been issued is refused for a moment.
_MOUNT_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)
_ADVICE = {
    401: "The credentials were refused (401). Sign in again.",
    403: "Access is forbidden (403). Give this account the right to read it.",
    404: "It does not exist (404). Check the path.",
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a client's error, if it has one."""
    for cause in _chain(error):
        if (
            type(cause).__module__ == "aiohttp.http_exceptions"
        ):  # They say 400 of any broken reply, such as a cut body.
            return None
        for holder in (cause, getattr(cause, "response", None)):
            for name in ("status_code", "status", "code"):
                if str(value := getattr(holder, name, "")).isdigit() and int(value) >= 400:
                    return int(value)
        if isinstance(cause, PermissionError) or str(cause).startswith(
            "Forbidden"
        ):  # gcsfs raises a bare OSError.
            return 403
    # fsspec also says FileNotFoundError of a web server that it cannot reach.
    unreachable = any(type(cause).__module__.startswith("aiohttp") for cause in _chain(error))
    return (
        404
        if not unreachable and any(isinstance(cause, FileNotFoundError) for cause in _chain(error))
        else None
    )


def pause_after(error: Exception, attempt: int, remote: bool) -> float | None:
    """The seconds to wait before the next attempt, or None if the fault will not pass."""
    backoff = random.uniform(0.5, 1) * min(0.1 * 2 ** min(attempt, 10), 30)
    if not remote:
        return backoff if isinstance(error, OSError) and error.errno in _MOUNT_FAULTS else None
    if any(
        getattr(cause, "retryable", False) for cause in _chain(error)
    ):  # a token's refresh, in google-auth
        return backoff
    status = status_of(error)
    if status == 401:
        return UNAUTHORIZED_PAUSES_S[attempt] if attempt < len(UNAUTHORIZED_PAUSES_S) else None
    if status is not None:
        return max(backoff, _asked_pause(error)) if status in (408, 429) or status >= 500 else None
    client = type(error).__module__.split(".")[0]
    passing = isinstance(error, OSError | TimeoutError) or client.startswith(
        ("aiohttp", "http", "fsspec", "google")
    )
    return backoff if passing else None


def _asked_pause(error: Exception) -> float:
    """The seconds in the standard `Retry-After` header, or until the Hub's `RateLimit` header says a quota is new."""
    for cause in _chain(error):
        headers = getattr(getattr(cause, "response", cause), "headers", None) or {}
        if match := re.search(
            r"(?:^|;\s*t=)(\d+)$", headers.get("Retry-After") or headers.get("RateLimit") or ""
        ):
            return int(match.group(1))
    return 0


def advice_for(error: Exception, remote: bool) -> str:
    if remote:
        return _ADVICE.get(status_of(error) or 0) or describe(error)
    if isinstance(error, FileNotFoundError):
        return f"It does not exist: there is no {error.filename}. Check the path."
    if isinstance(error, OSError) and error.strerror:
        fix = (
            "Give this user the right to read it"
            if isinstance(error, PermissionError)
            else "Check the disk or mount"
        )
        return f"{error.strerror}{f' in {error.filename}' if error.filename else ''}. {fix}."
    return describe(error)
