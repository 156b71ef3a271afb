"""Connects to GCS through gcsfs, and changes what gcsfs does by itself at a fault."""

import datetime
import threading
import time
from typing import Any

from .hedging import SILENCE_S

_CONNECT_TIMEOUT_S = 10
_CLIENT_CLOSED_REQUEST = 499
_REFRESH_PAUSE_S = 10
_look_lock = threading.Lock()


def connect() -> Any:
    import aiohttp

    # gcsfs's default class is an experimental one, which would also ask for a bucket's kind.
    from gcsfs.core import GCSFileSystem

    # A large read may take any time, as long as bytes keep coming.
    timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=2 * SILENCE_S)
    filesystem = GCSFileSystem(
        skip_instance_cache=True, use_listings_cache=False, requests_timeout=timeout
    )
    _leave_retries_to_us(filesystem)
    _use_the_token_until_it_expires(filesystem.credentials)
    return filesystem


def _leave_retries_to_us(filesystem: Any) -> None:
    """gcsfs retries six times over half a minute, also after a 401, and has no setting for that."""
    from gcsfs.retry import HttpError

    request_once = type(filesystem)._request.__wrapped__

    async def request(*arguments: Any, **options: Any) -> Any:
        reply = await request_once(filesystem, *arguments, **options)
        status = reply[0]
        if status == _CLIENT_CLOSED_REQUEST:  # gcsfs would take the error's text for the data.
            raise HttpError({"code": status, "message": "The request was cancelled"})
        return reply

    filesystem._request = request


def _use_the_token_until_it_expires(credentials: Any) -> None:
    """gcsfs refreshes a token five minutes early, and fails every request if it cannot."""
    next_refresh_at = 0.0

    def maybe_refresh() -> None:
        nonlocal next_refresh_at
        if time.monotonic() < next_refresh_at and _has_unexpired_token(credentials):
            return
        try:
            type(credentials).maybe_refresh(credentials)
        except Exception:
            if not _has_unexpired_token(credentials):
                raise
            next_refresh_at = time.monotonic() + _REFRESH_PAUSE_S

    credentials.maybe_refresh = maybe_refresh


def _has_unexpired_token(credentials: Any) -> bool:
    expiry = getattr(credentials.credentials, "expiry", None)  # in UTC, with no time zone
    now = datetime.datetime.now(datetime.UTC).replace(tzinfo=None)
    return expiry is not None and now < expiry


def lacks_credentials(filesystem: Any) -> bool:
    """Whether gcsfs has found none, and reads anonymously though no setting asks for that."""
    credentials = filesystem.credentials
    return credentials.token is None and credentials.method == "anon"


def look_for_credentials_again(filesystem: Any) -> None:
    """gcsfs looks only once, but a new pod's metadata server may not be up at first."""
    if _look_lock.acquire(blocking=False):  # Of many refused requests, one is enough.
        try:
            filesystem.credentials.connect()
        finally:
            _look_lock.release()
