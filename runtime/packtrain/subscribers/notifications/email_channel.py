"""The notification channel `email`."""

from collections.abc import Mapping
from typing import Any

from packtrain import smtp
from packtrain.contracts.channel import Channel, ChannelContext, ChannelMessage, DeliveryError
from packtrain.errors import TaskError
from packtrain.model import Notification

_SEND_TIMEOUT = 30.0


class EmailChannel(Channel):
    """Sends a notification by email, through an smtp connection."""

    groups_repeats = True

    async def resolve_address(
        self, notification: Notification, ctx: ChannelContext
    ) -> dict[str, Any]:
        resolved = await ctx.resolve_connection(str(notification.connection))
        if not isinstance(resolved.connection, smtp.SmtpServer):
            raise TaskError(f"the connection '{notification.connection}' is not an smtp:// one")
        headers = await ctx.evaluate_settings(
            [notification.from_, notification.to, notification.cc or []]
        )
        sender, to, cc = (list(map(str, smtp.parse_addresses(header))) for header in headers)
        if len(sender) != 1 or not to:
            raise TaskError("an email needs one address in 'from', and at least one in 'to'")
        return {
            "server": resolved.settings,
            "folder": resolved.directory,
            "from": sender,
            "to": to,
            "cc": cc,
        }

    async def send(self, message: ChannelMessage, address: Mapping[str, Any]) -> None:
        email = smtp.compose_message(
            sender=smtp.parse_addresses(address["from"])[0],
            to=smtp.parse_addresses(address["to"]),
            cc=smtp.parse_addresses(address["cc"]),
            subject=message.subject,
            text=message.text.encode(errors="backslashreplace").decode(),
        )
        email.replace_header("Message-ID", f"<{message.id}@packtrain.invalid>")
        server = smtp.SmtpServer.model_validate(dict(address["server"]))
        try:
            await server.send(
                email, address["folder"], recipients=address.get("left"), time_limit=_SEND_TIMEOUT
            )
        except smtp.MailError as error:
            raise _to_delivery_error(error) from None


def _to_delivery_error(error: smtp.MailError) -> DeliveryError:
    """The address key `left` lists the recipients that a retry must still reach."""
    address_updates = {}
    if error.is_transient and error.rejected_recipients:
        address_updates["left"] = [
            recipient for recipient, code in error.rejected_recipients.items() if code < 500
        ]
    return DeliveryError(
        str(error),
        is_transient=error.is_transient,
        is_unavailable=isinstance(error, smtp.MailUnavailableError),
        address_updates=address_updates,
    )
