"""Which faults of storage are transient, and how long to wait after one."""

import errno
import random
import re
import time

LISTING_PATIENCE_S = 60
DISK_PATIENCE_S = 20
# A token that has just expired, or has just been issued, is refused for a moment.
UNAUTHORIZED_PAUSES_S = (0.5, 1.5, 3.0, 5.0)
_TRANSIENT_STATUSES = (408, 429, 499)  # and all from 500 on
_MOUNT_FAULTS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN)
_NETWORK_LIBRARIES = ("aiohttp", "http", "fsspec", "google")
_ASKED_SECONDS = re.compile(r"(?:^|;\s*t=)(\d+)$")


class Backoff:
    """Follows the faults of one request. Its patience counts from the first of them.

    A listing gets less patience than a read, since a server that cannot be reached at the start is
    more often misspelt than down.
    """

    def __init__(self, is_remote: bool, is_listing: bool, patience_s: float) -> None:
        self.faults = 0
        self._is_remote = is_remote
        self._is_listing = is_listing
        self._patience_s = patience_s
        self._refusals = 0  # the faults that were a 401
        self._first_fault_at: float | None = None

    def pause_after(self, error: Exception) -> float | None:
        """Returns the seconds to wait before the next attempt, or None if there is to be none."""
        now = time.monotonic()
        if self._first_fault_at is None:
            self._first_fault_at = now
        pause = self._pause_for(error)
        self.faults += 1
        if pause is None or now + pause >= self._first_fault_at + self._patience_with(error):
            return None
        return pause

    def _pause_for(self, error: Exception) -> float | None:
        if is_transient(error, self._is_remote):
            doubling = random.uniform(0.5, 1) * min(0.1 * 2 ** min(self.faults, 10), 30)
            return max(doubling, asked_pause(error))
        is_refusal = self._is_remote and status_of(error) == 401 and not is_from_the_hub(error)
        if not is_refusal or self._refusals >= len(UNAUTHORIZED_PAUSES_S):
            return None
        self._refusals += 1
        return UNAUTHORIZED_PAUSES_S[self._refusals - 1]

    def _patience_with(self, error: Exception) -> float:
        if not self._is_remote:
            return min(self._patience_s, DISK_PATIENCE_S)
        is_sure_to_pass = asked_pause(error) > 0 or is_transient_refresh_fault(error)
        if self._is_listing and not is_sure_to_pass:
            return min(self._patience_s, LISTING_PATIENCE_S)
        return self._patience_s


def is_transient(error: Exception, remote: bool) -> bool:
    if not remote:
        return isinstance(error, OSError) and error.errno in _MOUNT_FAULTS
    if is_transient_refresh_fault(error):
        return True
    status = status_of(error)
    if status is not None:
        return status in _TRANSIENT_STATUSES or status >= 500
    return isinstance(error, OSError) or type(error).__module__.startswith(_NETWORK_LIBRARIES)


def is_transient_refresh_fault(error: Exception) -> bool:
    """Tells whether google-auth could not refresh a token, for a reason that may pass.

    A VM's credentials never say `retryable` of a metadata server that they cannot reach.
    """
    for cause in causes_of(error):
        is_googles = type(cause).__module__.startswith("google.auth")
        is_unreachable = is_googles and type(cause).__name__ == "TransportError"
        if is_unreachable or getattr(cause, "retryable", False):
            return True
    return False


def is_from_the_hub(error: Exception) -> bool:
    return any(type(cause).__module__.startswith("huggingface_hub") for cause in causes_of(error))


def status_of(error: BaseException) -> int | None:
    """Finds the HTTP status behind a client's error, if it has one."""
    causes = causes_of(error)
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


def asked_pause(error: Exception) -> float:
    """Returns the seconds in a `Retry-After` header, or in the Hub's `RateLimit`, or else 0."""
    for cause in causes_of(error):
        response = getattr(cause, "response", cause)
        headers = getattr(response, "headers", None) or {}
        said = headers.get("Retry-After")
        if not said and _own_status(cause) == 429:  # The Hub sends `RateLimit` with every reply.
            said = headers.get("RateLimit")
        asked = _ASKED_SECONDS.search(said or "")
        if asked:
            return int(asked.group(1))
    return 0


def causes_of(error: BaseException | None) -> list[BaseException]:
    """Returns an error, its cause, that one's cause, and so on."""
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__
    return causes
