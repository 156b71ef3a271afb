"""Which faults of storage are transient, how long to wait, and what to say of the others."""

import errno
import random
import re

from ..base import describe

LISTING_PATIENCE_S = 60
DISK_PATIENCE_S = 20
# A token that has just expired, or has just been issued, is refused for a moment.
UNAUTHORIZED_PAUSES_S = (0.5, 1.5, 3.0, 5.0)
_MOUNT_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)
_NETWORK_LIBRARIES = ("aiohttp", "http", "fsspec", "google")
_ASKED_SECONDS = re.compile(r"(?:^|;\s*t=)(\d+)$")
_ADVICE = {
    401: "The credentials were refused (401). Sign in again.",
    403: "Access is forbidden (403). Give this account the right to read it.",
    404: "It does not exist (404). Check the path.",
}


def pause_after(error: Exception, attempt: int, remote: bool) -> float | None:
    """Returns the seconds to wait before the next attempt, or None if the fault is permanent."""
    if remote and status_of(error) == 401 and not _is_transient_refresh_fault(error):
        if attempt < len(UNAUTHORIZED_PAUSES_S):
            return UNAUTHORIZED_PAUSES_S[attempt]
        return None
    if not _is_transient(error, remote):
        return None
    backoff = random.uniform(0.5, 1) * min(0.1 * 2 ** min(attempt, 10), 30)
    return max(backoff, _asked_pause(error))


def _is_transient(error: Exception, remote: bool) -> bool:
    if not remote:
        return isinstance(error, OSError) and error.errno in _MOUNT_FAULTS
    if _is_transient_refresh_fault(error):
        return True
    status = status_of(error)
    if status is not None:
        return status in (408, 429) or status >= 500
    return isinstance(error, OSError) or type(error).__module__.startswith(_NETWORK_LIBRARIES)


def _is_transient_refresh_fault(error: Exception) -> bool:
    """Tells whether google-auth could not refresh a token, and says that it may be tried again."""
    return any(getattr(cause, "retryable", False) for cause in _causes(error))


def status_of(error: BaseException) -> int | None:
    """Finds the HTTP status behind a client's error, if it has one."""
    causes = _causes(error)
    for cause in causes:
        if type(cause).__module__ == "aiohttp.http_exceptions":
            return None  # These say 400 of any broken reply, such as a cut body.
        status = _own_status(cause)
        if status is not None:
            return status
    # fsspec also says FileNotFoundError of a web server that it cannot reach.
    is_unreachable = any(type(cause).__module__.startswith("aiohttp") for cause in causes)
    if not is_unreachable and any(isinstance(cause, FileNotFoundError) for cause in causes):
        return 404
    return None


def _own_status(error: BaseException) -> int | None:
    """Looks for an error status wherever one of the clients puts it."""
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            value = getattr(holder, name, "")
            if str(value).isdigit() and int(value) >= 400:
                return int(value)
    # gcsfs raises a bare OSError.
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return 403
    return None


def _asked_pause(error: Exception) -> float:
    """Returns the seconds in a `Retry-After` header, or in the Hub's `RateLimit`, or else 0."""
    for cause in _causes(error):
        response = getattr(cause, "response", cause)
        headers = getattr(response, "headers", None) or {}
        asked = _ASKED_SECONDS.search(headers.get("Retry-After") or headers.get("RateLimit") or "")
        if asked:
            return int(asked.group(1))
    return 0


def _causes(error: BaseException | None) -> list[BaseException]:
    """Returns an error, its cause, that one's cause, and so on."""
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__
    return causes


def advice_for(error: Exception, remote: bool) -> str:
    """Says what a lasting fault is, and what to do about it."""
    if remote:
        return _ADVICE.get(status_of(error) or 0) or describe(error)
    if isinstance(error, FileNotFoundError):
        return f"It does not exist: there is no {error.filename}. Check the path."
    if not isinstance(error, OSError) or not error.strerror:
        return describe(error)
    problem = error.strerror
    if error.filename:
        problem += f" in {error.filename}"
    if isinstance(error, PermissionError):
        return f"{problem}. Give this user the right to read it."
    return f"{problem}. Check the disk or mount."
