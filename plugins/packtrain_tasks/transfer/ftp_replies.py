"""Interpretation of FTP replies, whose code 550 does not distinguish missing from unreadable."""

import re

from packtrain_tasks.transfer.client import PathStatus

_DENIED = re.compile(r"(?i)permission|denied|privilege|not (allowed|authori[sz]ed|permitted)")
_MISSING = re.compile(
    r"(?i)no such|not found|(not|n't) exist|can(not|'t) find"
    r"|no (file|data ?set|member|match|entr)|\bempty\b"
)
# The fields before the name, in the LIST formats of Unix and of Windows.
_DIRECTORY_ENTRY = re.compile(
    r"(?:d[-rwxsStT]{9}.*?\s\d\d?\s+(?:\d\d?:\d\d|\d{4}) |[-/\d]+\s+\S+\s+<DIR>\s+)(.+)"
)


def is_unsupported_command(reply: str) -> bool:
    return reply.startswith(("500", "502", "504"))


def classify_size_error(reply: str) -> PathStatus:
    """Return the status of a path that is not a directory, from the 5xx `reply` to SIZE."""
    if is_unsupported_command(reply):
        return PathStatus("unsupported", reply=reply)
    if _DENIED.search(reply):
        return PathStatus("denied", reply=reply)
    if _MISSING.search(reply):
        return PathStatus("missing", reply=reply)
    return PathStatus("failed", reply=reply)


def is_empty_listing(reply: str) -> bool:
    """Return True if `reply`, which a server sent in place of a listing, means that it is empty."""
    if reply.startswith("2"):
        return True
    return bool(_MISSING.search(reply)) and not _DENIED.search(reply)


def parse_directory_names(lines: list[str]) -> set[str]:
    """Return the names of the directories in the output `lines` of LIST."""
    return {match[1] for match in map(_DIRECTORY_ENTRY.fullmatch, lines) if match}
