"""Expiring credentials: the key in a sign-in link, and the cookie that it is exchanged for.

Both are signed with the API token, so nothing is stored, and a new token revokes them all.
"""

import hashlib
import hmac
from typing import Literal

from itsdangerous import TimestampSigner

type Purpose = Literal["link", "cookie"]

MAX_AGE_SECONDS: frozendict[Purpose, int] = frozendict(
    {
        "link": 3600,  # the link is printed, and may remain in a log for years
        "cookie": 30 * 86400,
    }
)


class CredentialSigner:
    """Creates and verifies the credentials that derive from the API token `token`."""

    def __init__(self, token: str) -> None:
        if not token:
            raise ValueError("the API token must not be empty")
        self._token = _encode_text(token)
        # Browsers share a host's cookies among its ports, so each daemon needs a distinct name.
        name_suffix = hmac.digest(self._token, b"name", "sha256").hex()[:4]
        self.cookie_name = f"packtrain-{name_suffix}"

    def create_sign_in_link(self) -> str:
        """Return a sign-in URL relative to the page. Browsers never send its fragment."""
        return f"#/sign-in?key={self.create_credential('link')}"

    def create_credential(self, purpose: Purpose) -> str:
        """Return a credential that is valid only for `purpose`, for `MAX_AGE_SECONDS[purpose]`."""
        return self._create_signer(purpose).sign(purpose).decode()

    def verify_credential(self, purpose: Purpose, credential: str) -> bool:
        """Return True if `credential` was created for `purpose` and has not expired."""
        signer = self._create_signer(purpose)
        return signer.validate(_encode_text(credential), max_age=MAX_AGE_SECONDS[purpose])

    def verify_token(self, candidate: str) -> bool:
        """Return True if `candidate` is the API token itself."""
        return hmac.compare_digest(_encode_text(candidate.strip()), self._token)

    def _create_signer(self, purpose: Purpose) -> TimestampSigner:
        return TimestampSigner(
            self._token, salt=purpose, key_derivation="hmac", digest_method=hashlib.sha256
        )


def _encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, including the lone surrogates that a client can send in JSON."""
    return text.encode(errors="surrogatepass")
