"""Says what a lasting fault of storage is, and what to do about it."""

import re

from ..base import describe
from .retries import causes_of, is_transient_refresh_fault, status_of

NO_CREDENTIALS = (
    "No Google credentials were found, and it is not public (401). Run `gcloud auth "
    "application-default login`, or give this VM or pod a service account."
)
_MOST_REASON_CHARACTERS = 400
# By the name of the error that huggingface_hub raises.
_OF_THE_HUB = {
    "GatedRepoError": (
        "It is gated. Accept its terms on its page of the Hub, and set HF_TOKEN to a token of that "
        "account."
    ),
    "RepositoryNotFoundError": (
        "It has nothing of that name that this account may see. Check the name; if it "
        "is private, set HF_TOKEN."
    ),
    "RevisionNotFoundError": "It does not have that branch or commit. Check what follows @.",
}
# By a pattern in what the server says.
_OF_A_REASON = {
    r"vpc ?service ?controls|organization's policy": (
        "A service perimeter keeps this machine from the bucket (403). Run inside the perimeter, "
        "or have its administrator add a rule for this project."
    ),
    r"requester pays": (
        "The bucket charges its readers. Name the project that pays, in the environment variable "
        "FSSPEC_GCS_REQUESTER_PAYS."
    ),
}
_OF_A_STATUS = {
    401: "The credentials were refused (401). Sign in again.",
    403: "Access is forbidden (403). Give this account the right to read it.",
    429: "The server's quota is used up (429). Wait, or raise data_stall_timeout_s.",
}


def advice_for_remote(error: Exception) -> str:
    """Returns the likely cause and its cure, and then the server's own words."""
    for cause in causes_of(error):
        if type(cause).__name__ in _OF_THE_HUB:
            return f"The Hub refuses it ({status_of(error)}). {_OF_THE_HUB[type(cause).__name__]}"
    if is_transient_refresh_fault(error):
        return (
            "Google's token could not be refreshed. Check the metadata server and the network. "
            f"google-auth says: {_reason_of(causes_of(error)[-1])}"
        )
    reason = _reason_of(error)
    for pattern, advice in _OF_A_REASON.items():
        if re.search(pattern, reason, re.IGNORECASE):
            return f"{advice} The server says: {reason}"
    status = status_of(error)
    if status == 404:
        return "It does not exist (404). Check the path."
    if status in _OF_A_STATUS:
        return f"{_OF_A_STATUS[status]} The server says: {reason}"
    return describe(error)


def _reason_of(error: BaseException) -> str:
    """Returns an error's message on one line, without the URL that gcsfs puts first."""
    text = re.sub(r"^(Forbidden|Bad Request): .*\n", "", str(error))
    return " ".join(text.split())[:_MOST_REASON_CHARACTERS]


def advice_for_disk(error: Exception) -> str:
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
