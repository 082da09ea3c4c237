"""The static files of the web page, and its content security policy."""

from pathlib import Path

MEDIA_TYPES = frozendict(
    {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
)

_STATIC_DIRECTORY = Path(__file__).with_name("static")


def read_static_files() -> dict[str, str]:
    """Return the text of each file, by its path relative to `static/`."""
    return {
        file.relative_to(_STATIC_DIRECTORY).as_posix(): file.read_text(encoding="utf-8")
        for file in sorted(_STATIC_DIRECTORY.rglob("*.*"))
        if file.suffix in MEDIA_TYPES
    }


def build_security_policy(**allowed_sources: str) -> str:
    """Return a content security policy that allows only `allowed_sources`, by resource type.

    The policy also forbids every DOM API that parses a string as markup.
    """
    directives = [
        "default-src 'none'",
        *(f"{resource_type}-src {source}" for resource_type, source in allowed_sources.items()),
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    ]
    return "; ".join(directives)
