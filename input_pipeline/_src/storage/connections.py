"""Opens and closes the fsspec file systems of remote servers."""

import asyncio
import contextlib

import fsspec
from fsspec import AbstractFileSystem

from ..base import ConfigError, describe, redact
from . import gcs
from .paths import is_gcs, is_web


def connect(path: str, hf_token: str | None) -> AbstractFileSystem:
    """Opens the file system of a URL's server."""
    if "::" in path:
        raise ConfigError(
            redact(f"{path} is a chained URL, which cannot be read in ranges. Name the files.")
        )
    if is_gcs(path):
        return gcs.connect()
    options: dict[str, object] = {}
    if is_web(path):
        options["skip_instance_cache"] = True  # `disconnect` must not close another's session.
    if path.startswith("hf://"):
        options["token"] = hf_token
    try:
        filesystem, _ = fsspec.url_to_fs(path, **options)
    except Exception as error:
        raise ConfigError(redact(f"Cannot connect to {path}: {describe(error)}")) from None
    return filesystem


def disconnect(path: str, filesystem: AbstractFileSystem) -> None:
    """Closes the session of a file system on GCS or the web. It does not wait for that.

    Other file systems come from fsspec's cache, and may have other users.
    """
    session = getattr(filesystem, "_session", None)
    if session is None or not (is_gcs(path) or is_web(path)):
        return
    with contextlib.suppress(RuntimeError):  # A forked child has no event loop.
        loop = filesystem.loop
        asyncio.run_coroutine_threadsafe(session.close(), loop)
