"""The errors of sending mail."""

from collections.abc import Mapping

from packtrain.errors import TaskError, UnavailableError


class MailError(TaskError):
    """A message was not delivered to all of its recipients."""

    def __init__(
        self, message: str, is_transient: bool = False, reply_codes: Mapping[str, int] | None = None
    ) -> None:
        super().__init__(message)
        self.is_transient = is_transient
        """True if an unchanged retry may succeed."""
        self.rejected_recipients = reply_codes or {}
        """The reply code for each rejected address. If not empty, all others have the message."""


class MailUnavailableError(MailError, UnavailableError):
    """The server cannot be reached, does not reply, or rejects the session with a 4xx code."""

    def __init__(self, message: str) -> None:
        super().__init__(message, is_transient=True)
