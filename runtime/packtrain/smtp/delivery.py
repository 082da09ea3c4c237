"""Delivery of one message, in as many SMTP transactions as the server's limits require."""

from collections import deque
from collections.abc import Iterable

import aiosmtplib

from packtrain.smtp.message import encode_domain

# RFC 5321, 4.5.3.1.10: "too many recipients" is 452, and 552 on older servers.
_RECIPIENT_LIMIT_CODES = (452, 552)


class Delivery:
    """The state of each of the `recipients` of `content`. `is_utf8` selects SMTPUTF8."""

    def __init__(
        self, sender: str, recipients: Iterable[str], content: bytes, *, is_utf8: bool
    ) -> None:
        self.pending = deque(recipients)
        self.delivered: list[str] = []
        self.rejections: dict[str, aiosmtplib.SMTPRecipientRefused] = {}
        self._sender = sender
        self._content = content
        self._is_utf8 = is_utf8

    async def run_transaction(self, client: aiosmtplib.SMTP) -> None:
        """Send the message to as many `pending` recipients as `client`'s server accepts."""
        options = ["SMTPUTF8"] if self._is_utf8 else []
        if client.supports_extension("size"):
            options.append(f"SIZE={len(self._content)}")
        await client.mail(self._sender, options=options, encoding="utf-8")
        accepted = await self._add_recipients(client)
        if accepted:
            await client.data(self._content)
            self.delivered += accepted

    async def _add_recipients(self, client: aiosmtplib.SMTP) -> list[str]:
        accepted: list[str] = []
        while self.pending:
            recipient = self.pending[0]
            try:
                await client.rcpt(encode_domain(recipient), encoding="utf-8")
            except aiosmtplib.SMTPRecipientRefused as reply:
                if not client.is_connected:
                    raise
                if accepted and reply.code in _RECIPIENT_LIMIT_CODES:
                    break
                self.rejections[recipient] = reply
            else:
                accepted.append(recipient)
            self.pending.popleft()
        return accepted
