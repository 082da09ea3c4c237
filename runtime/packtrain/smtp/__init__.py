"""SMTP connections and message composition, for the `mail` task and for notifications."""

from packtrain.smtp.errors import MailError, MailUnavailableError
from packtrain.smtp.message import compose_message, parse_addresses, sanitize_header
from packtrain.smtp.server import SmtpServer

__all__ = [
    "MailError",
    "MailUnavailableError",
    "SmtpServer",
    "compose_message",
    "parse_addresses",
    "sanitize_header",
]
