"""Reads files of the Hugging Face Hub by their URLs.

`HfFileSystem` calls the Hub's API when it opens a file, and that allows 500 calls in five minutes.
"""

import re
from typing import NamedTuple
from urllib.parse import unquote

from .hedging import SILENCE_S

_PATH = re.compile(
    r"""
    hf://(?!buckets/)(?:(?P<kind>dataset|space)s/)?
    (?P<repo>[^/@]+(?=@)|[^/@]+/[^/@]+)
    (?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?
    /(?P<name>.+)
    """,
    re.VERBOSE,
)


class HubFile(NamedTuple):
    repo: str
    kind: str  # of repository
    revision: str
    name: str

    @classmethod
    def at(cls, path: str) -> "HubFile | None":
        """Parses a path, or returns None if it is not that of a file in a repository.

        >>> HubFile.at("hf://datasets/allenai/c4@1588ec/en/a.json.gz")
        HubFile(repo='allenai/c4', kind='dataset', revision='1588ec', name='en/a.json.gz')
        """
        match = _PATH.fullmatch(path)
        if match is None:
            return None
        return cls(
            repo=match["repo"],
            kind=match["kind"] or "model",
            revision=unquote(match["revision"] or "main"),
            name=match["name"],
        )

    def read(self, token: str | None, byte_range: tuple[int, int] | None = None) -> bytes:
        """Makes one request, for a range or for the whole file."""
        from huggingface_hub import errors, get_session, hf_hub_url, utils

        url = hf_hub_url(self.repo, self.name, repo_type=self.kind, revision=self.revision)
        headers = utils.build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
        if byte_range:
            start, stop = byte_range
            headers["Range"] = f"bytes={start}-{stop - 1}"
        response = get_session().get(url, headers=headers, timeout=2 * SILENCE_S)
        try:
            utils.hf_raise_for_status(response)
        except errors.EntryNotFoundError as error:
            raise FileNotFoundError(self.name) from error
        return response.content
