"""The `mail` task."""

import mimetypes
from email.headerregistry import Address
from email.message import EmailMessage
from hashlib import blake2s
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, WithJsonSchema, field_validator, model_validator

from packtrain import Context, TaskError, TaskType
from packtrain.model import Interval, Text
from packtrain.smtp import MailError, SmtpServer, compose_message, parse_addresses, sanitize_header
from packtrain_tasks.common import paths
from packtrain_tasks.common.paths import PathText
from packtrain_tasks.common.settings import OneOrMore, get_connection_settings, get_exclusive_field
from packtrain_tasks.common.text import Encoding, decode_text

__all__ = ["Mail", "SmtpServer"]

_MAX_MESSAGE_BYTES = 64 << 20
_X_PRIORITY_VALUES = {"high": "1", "low": "5"}


def _parse_addresses(raw_value: Any) -> tuple[Address, ...]:
    texts = raw_value if isinstance(raw_value, list | tuple) else [raw_value]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("expected a mail address, or a list of them")
    return parse_addresses(texts)


type Addresses = Annotated[
    tuple[Address, ...],
    PlainValidator(_parse_addresses),
    WithJsonSchema({"type": ["string", "array"]}),
]


class Mail(TaskType):
    """Sends one email message through an SMTP connection."""

    connection: str
    from_: Addresses
    to: Addresses = ()
    cc: Addresses = ()
    bcc: Addresses = ()
    subject: Text
    body: Text | None = None
    body_file: PathText | None = None
    html: Text | None = None
    html_file: PathText | None = None
    encoding: Encoding = "utf-8"
    attachments: Annotated[tuple[PathText, ...], OneOrMore] = ()
    priority: Literal["low", "normal", "high"] = "normal"
    deadline: Interval = 300.0

    @field_validator("attachments", mode="before")
    @classmethod
    def _split_attachments(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, str):
            return raw_value
        return [path.strip() for path in raw_value.split("|") if path.strip()]

    @field_validator("from_")
    @classmethod
    def _validate_single_sender(cls, senders: tuple[Address, ...]) -> tuple[Address, ...]:
        if len(senders) != 1:
            raise ValueError("expected one address")
        return senders

    @model_validator(mode="after")
    def _validate_message(self) -> Self:
        get_exclusive_field(self, "body", "body_file", required=False)
        get_exclusive_field(self, "html", "html_file", required=False)
        if not (self.to or self.cc or self.bcc):
            raise ValueError("there is no recipient in 'to', 'cc' or 'bcc'")
        return self

    async def check(self, ctx: Context) -> None:
        await ctx.in_thread(self._check_files, ctx)
        server = await get_connection_settings(ctx, self.connection, SmtpServer, "smtp://")
        try:
            await server.check(ctx.folder)
        except MailError as error:
            if not error.is_transient:
                raise
            # The server may recover before the task runs, so this must not block the run.
            ctx.log.warning(str(error))

    async def run(self, ctx: Context) -> None:
        server = await get_connection_settings(ctx, self.connection, SmtpServer, "smtp://")
        message = await ctx.in_thread(self._compose_message, ctx)
        # A retry after a partial failure must not send to the successful recipients again.
        message_key = blake2s(ascii((self.subject, self.body, self.html)).encode()).hexdigest()
        delivered_by_key = await ctx.recall() or {}
        delivered = delivered_by_key.get(message_key, [])
        all_recipients = [address.addr_spec for address in (*self.to, *self.cc, *self.bcc)]
        recipients = [address for address in all_recipients if address not in delivered]

        async def record_delivered(addresses: list[str]) -> None:
            await ctx.remember({message_key: [*delivered, *addresses]})

        if recipients:
            await server.send(
                message,
                ctx.folder,
                recipients=recipients,
                time_limit=self.deadline,
                on_partial_delivery=record_delivered,
            )
        if await ctx.recall():
            await ctx.remember({})

    def _check_files(self, ctx: Context) -> None:
        body_paths = filter(None, (self.body_file, self.html_file))
        body_files = [paths.find_single_file(ctx.locate(path)) for path in body_paths]
        size = sum(file.stat().st_size for file in (*body_files, *self._find_attachments(ctx)))
        if size > _MAX_MESSAGE_BYTES:
            raise TaskError(f"the files come to {size >> 20} MB, and a message may hold 64 MB")

    def _find_attachments(self, ctx: Context) -> list[Path]:
        files = []
        for pattern in self.attachments:
            files += paths.find_files(ctx.locate(pattern))
        return list(dict.fromkeys(files))

    def _compose_message(self, ctx: Context) -> EmailMessage:
        body = self._read_text(ctx, self.body_file) or self.body or ""
        html = self._read_text(ctx, self.html_file) or self.html
        message = compose_message(
            sender=self.from_[0], to=self.to, cc=self.cc, subject=self.subject, text=body
        )
        if self.priority in _X_PRIORITY_VALUES:
            message["X-Priority"] = _X_PRIORITY_VALUES[self.priority]
            message["Importance"] = self.priority
        if html and body:
            message.add_alternative(html, subtype="html")
        elif html:
            message.set_content(html, subtype="html")
        for file in self._find_attachments(ctx):
            _attach_file(message, file)
        return message

    def _read_text(self, ctx: Context, path: str | None) -> str | None:
        if path is None:
            return None
        file = paths.find_single_file(ctx.locate(path))
        return decode_text(_read_bytes(file), self.encoding, str(file))


def _read_bytes(file: Path) -> bytes:
    with paths.translate_os_errors(f"read {file}"):
        return file.read_bytes()


def _attach_file(message: EmailMessage, file: Path) -> None:
    content_type, compression = mimetypes.guess_type(f"_{''.join(file.suffixes)}")
    if not content_type or compression or content_type.startswith(("message/", "multipart/")):
        content_type = "application/octet-stream"
    maintype, subtype = content_type.split("/")
    name = sanitize_header(file.name.encode(errors="replace").decode())
    message.add_attachment(_read_bytes(file), maintype=maintype, subtype=subtype, filename=name)
