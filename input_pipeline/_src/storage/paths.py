"""Tells the kinds of paths and URLs apart."""

import os


def is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def is_gcs(path: str) -> bool:
    return path.startswith(("gs://", "gcs://"))


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def without_query(path: str) -> str:
    """A URL's query may hold a signature, which says nothing about the file and changes from run to run."""
    return path.partition("?")[0] if is_web(path) else path


def file_name(path: str) -> str:
    """In lower case."""
    return without_query(path).rpartition("/")[2].lower()


def local_path(path: str) -> str:
    return os.path.expanduser(path.removeprefix("file://"))


def join_path(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}"
