"""Tells the kinds of paths and URLs apart."""

import os


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def is_gcs(path: str) -> bool:
    return path.startswith(("gs://", "gcs://"))


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def without_query(path: str) -> str:
    """Drops a URL's query, which may hold a signature that changes from run to run."""
    if is_web(path):
        return path.partition("?")[0]
    return path


def file_name(path: str) -> str:
    """Returns the last part of a path or URL, in lower case."""
    return without_query(path).rpartition("/")[2].lower()


def local_path(path: str) -> str:
    """Resolves `file://` and `~`."""
    return os.path.expanduser(path.removeprefix("file://"))


def join_path(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"
