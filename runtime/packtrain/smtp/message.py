"""Parsing addresses and composing messages."""

import re
from collections.abc import Sequence
from contextlib import suppress
from email import policy
from email.errors import NonASCIILocalPartDefect, ObsoleteHeaderDefect
from email.headerregistry import Address
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from typing import Any

lazy import idna

_ADDRESS_PATTERN = re.compile(r'(?:"(?:\\.|[^"\\])*"|[^,;])+')


def sanitize_header(text: str) -> str:
    """Return `text` on one line, with nothing that would be decoded as an RFC 2047 encoded word."""
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip().replace("=?", "=\u200b?")


def parse_addresses(addresses: str | Sequence[str]) -> tuple[Address, ...]:
    """Parse `addresses`, separated by commas or semicolons. Raise ValueError for an invalid one."""
    texts = [addresses] if isinstance(addresses, str) else addresses
    parts = (part.strip() for text in texts for part in _ADDRESS_PATTERN.findall(text))
    return tuple(_read_address(part) for part in parts if part)


def _read_address(text: str) -> Address:
    ignored_defects = (NonASCIILocalPartDefect, ObsoleteHeaderDefect)
    with suppress(Exception):  # the parser raises errors of many kinds on bad input
        header: Any = policy.default.header_factory("To", text)
        [group] = header.groups
        [address] = group.addresses
        is_well_formed = all(isinstance(defect, ignored_defects) for defect in header.defects)
        is_one_line = len(text.splitlines()) == 1 and address.addr_spec.isprintable()
        if is_well_formed and is_one_line and address.domain and "=?" not in address.addr_spec:
            encode_domain(address.addr_spec)  # raises if the domain is invalid
            return Address(sanitize_header(address.display_name), address.username, address.domain)
    raise ValueError(
        f'{text!r} is not a mail address; write it like ops@example.com or "Ops, nights" '
        "<ops@example.com>"
    )


def encode_domain(addr_spec: str) -> str:
    """Return `addr_spec` with its domain in ASCII, by IDNA 2008, which every server accepts."""
    local_part, separator, domain = addr_spec.rpartition("@")
    if domain.isascii():
        return addr_spec
    return local_part + separator + idna.encode(domain, uts46=True).decode()


def compose_message(
    *,
    sender: Address,
    to: Sequence[Address],
    cc: Sequence[Address] = (),
    bcc: Sequence[Address] = (),
    subject: str,
    text: str,
) -> EmailMessage:
    """Return a message with the plain-text body `text`. `subject` is sanitized."""
    message = EmailMessage(policy.default.clone(cte_type="7bit"))
    for name, addresses in (("From", [sender]), ("To", to), ("Cc", cc), ("Bcc", bcc)):
        if addresses:
            message[name] = [
                Address(address.display_name, address.username, encode_domain(address.domain))
                for address in addresses
            ]
    message["Subject"] = sanitize_header(subject)
    message["Date"] = formatdate(localtime=True)
    message["Message-ID"] = make_msgid(domain=encode_domain(sender.domain))
    message.set_content(text)
    return message
