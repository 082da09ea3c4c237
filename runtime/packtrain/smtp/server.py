"""The connection to an SMTP server."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from email.message import EmailMessage
from functools import partial
from pathlib import Path
from typing import Literal, Self

import aiosmtplib
from aiosmtplib.email import extract_recipients, extract_sender, flatten_message
from pydantic import model_validator

from packtrain.concurrency import run_in_thread
from packtrain.contracts.network_connection import TlsServerConnection, format_os_error
from packtrain.smtp.delivery import Delivery
from packtrain.smtp.errors import MailError, MailUnavailableError
from packtrain.smtp.message import encode_domain

_PORTS_BY_TLS_MODE = {"starttls": 587, "implicit": 465, "none": 25}
_CHECK_TIMEOUT = 5.0


class SmtpServer(TlsServerConnection):
    """A mail server: `smtp://user@host:587`."""

    tls: Literal["starttls", "implicit", "none"] = "starttls"

    @property
    def default_port(self) -> int:
        return _PORTS_BY_TLS_MODE[self.tls]

    @model_validator(mode="after")
    def _validate_tls_settings(self) -> Self:
        if self.effective_password and self.tls == "none":
            raise ValueError("with tls: none the password would be sent in clear; use starttls")
        if self.effective_password and not self.user:
            raise ValueError("a password needs a user, as in smtp://user@host")
        if self.port == _PORTS_BY_TLS_MODE["implicit"] and self.tls != "implicit":
            raise ValueError("port 465 speaks TLS from the first byte; set tls: implicit")
        return self

    async def check(self, folder: Path) -> None:
        """Connect and log in. Certificate paths are relative to the directory `folder`."""
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT), self._open_session(folder):
                pass
        except TimeoutError:
            message = f"{self.display_address} did not complete a login within {_CHECK_TIMEOUT:g}s"
            raise MailUnavailableError(message + self._get_tls_hint()) from None
        except MailError as error:
            if error.is_transient:
                raise MailUnavailableError(str(error)) from None
            raise

    def _get_tls_hint(self) -> str:
        if self.tls == "implicit":
            return ""
        return "; if this port expects TLS at once, set tls: implicit"

    async def send(
        self,
        message: EmailMessage,
        directory: Path,
        *,
        recipients: Sequence[str] | None = None,
        time_limit: float = 300.0,
        on_partial_delivery: Callable[[list[str]], Awaitable[None]] | None = None,
    ) -> None:
        """Send `message` to `recipients`, by default those in its headers, or raise MailError.

        `time_limit` is in seconds. Certificate paths are relative to `directory`. After each
        transaction that leaves recipients without the message, `on_partial_delivery` receives
        those who have it.
        """
        sender = extract_sender(message) or ""
        recipients = list(dict.fromkeys(recipients or extract_recipients(message)))
        addresses = dict.fromkeys([sender, *extract_recipients(message), *recipients])
        utf8_addresses = [address for address in addresses if not encode_domain(address).isascii()]
        is_utf8 = bool(utf8_addresses)
        content = await run_in_thread(
            partial(flatten_message, message, utf8=is_utf8, cte_type="7bit")
        )
        delivery = Delivery(sender, recipients, content, is_utf8=is_utf8)
        try:
            async with self._limit_time(time_limit), self._open_session(directory) as client:
                if is_utf8 and not client.supports_extension("smtputf8"):
                    raise MailError(
                        f"{self.display_address} does not offer SMTPUTF8, which is required for "
                        f"the non-ASCII text before the @ in {', '.join(utf8_addresses)}"
                    )
                while delivery.pending:
                    await delivery.run_transaction(client)
                    if on_partial_delivery and 0 < len(delivery.delivered) < len(recipients):
                        await on_partial_delivery(delivery.delivered)
        except MailError as error:
            if not delivery.delivered:
                raise
            if len(delivery.delivered) + len(delivery.rejections) < len(recipients):
                raise _create_interruption_error(error, recipients, delivery) from None
        if delivery.rejections:
            raise self._create_rejection_error(delivery)

    @asynccontextmanager
    async def _limit_time(self, time_limit: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(time_limit):
                yield
        except TimeoutError:
            text = f"{self.display_address}: the message was not confirmed within {time_limit:g}s"
            raise MailUnavailableError(text) from None

    @asynccontextmanager
    async def _open_session(self, directory: Path) -> AsyncIterator[aiosmtplib.SMTP]:
        context = None
        if self.tls != "none":
            context = await run_in_thread(self.create_tls_context, directory)
        with self._translate_errors(), await self.open_socket() as connection:
            client = aiosmtplib.SMTP(
                hostname=self.host,
                sock=connection,
                local_hostname=_get_ehlo_name(connection),
                timeout=self.timeout,
                use_tls=self.tls == "implicit",
                start_tls=False,
                tls_context=context,
            )
            try:
                await client.connect()
                await self._log_in(client)
                yield client
                assert client.transport
                with suppress(aiosmtplib.SMTPException):  # a failed QUIT does not affect delivery
                    await client.execute_command(b"QUIT", timeout=1)
            finally:
                if isinstance(client.transport, asyncio.WriteTransport):
                    client.transport.abort()  # a graceful close would outlive this call
                client.close()
                await asyncio.sleep(0)

    async def _log_in(self, client: aiosmtplib.SMTP) -> None:
        if self.tls == "starttls":
            await client.ehlo()
            if not client.supports_extension("starttls"):
                raise MailError(
                    f"{self.display_address} does not offer STARTTLS; check the port, "
                    "or set tls: none for a relay that needs no password"
                )
            await client.starttls()
        if self.effective_password:
            await client.login(self.user, self.effective_password)
        elif client.is_ehlo_or_helo_needed:
            try:
                await client.ehlo()
            except aiosmtplib.SMTPHeloError:
                if not client.is_connected:
                    raise
                await client.helo()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except aiosmtplib.SMTPResponseException as error:
            subject = {
                aiosmtplib.SMTPAuthenticationError: f"the login of '{self.user}'",
                aiosmtplib.SMTPSenderRefused: "the sender",
                aiosmtplib.SMTPDataError: "the message",
            }.get(type(error), "us")
            text = f"{self.display_address} refused {subject}: {error.code} {error.message}"
            raise MailError(text, is_transient=_is_transient_code(error.code)) from None
        except aiosmtplib.SMTPConnectTimeoutError:
            text = f"{self.display_address} sent no greeting within {self.timeout:g}s"
            raise MailUnavailableError(text + self._get_tls_hint()) from None
        except (OSError, aiosmtplib.SMTPException) as error:
            cause = error.__cause__ if isinstance(error.__cause__, ssl.SSLError) else error
            text = f"{self.display_address}: {format_os_error(cause)}"
            if self.tls == "implicit" and "does not speak TLS" in text:
                text += " from the first byte; set tls: starttls, or use the port for implicit TLS"
            if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError):
                raise MailUnavailableError(text) from None
            raise MailError(text) from None

    def _create_rejection_error(self, delivery: Delivery) -> MailError:
        replies = delivery.rejections
        names = ", ".join(f"{to} ({reply.code} {reply.message})" for to, reply in replies.items())
        codes = {to: reply.code for to, reply in replies.items()}
        text = f"{self.display_address} refused {names}"
        if delivery.delivered:
            text += "; the other recipients have the message"
        return MailError(text, any(map(_is_transient_code, codes.values())), codes)


def _create_interruption_error(
    cause: MailError, recipients: Sequence[str], delivery: Delivery
) -> MailError:
    """Return the error for a `delivery` that `cause` ended after a successful transaction."""
    default_code = 451 if cause.is_transient else 554
    codes = {to: default_code for to in recipients if to not in delivery.delivered}
    codes |= {to: reply.code for to, reply in delivery.rejections.items()}
    text = f"{cause}; the message was delivered to all recipients except {', '.join(codes)}"
    return MailError(text, any(map(_is_transient_code, codes.values())), codes)


def _is_transient_code(code: int) -> bool:
    return 400 <= code < 500


def _get_ehlo_name(connection: socket.socket) -> str:
    """Return the local address literal. A server may reject a host name that has no domain."""
    address = connection.getsockname()[0].partition("%")[0]
    return f"[IPv6:{address}]" if ":" in address else f"[{address}]"
