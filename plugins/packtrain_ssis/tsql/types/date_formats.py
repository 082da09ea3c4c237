"""Parsing and formatting of dates and times, with SQL Server's CONVERT styles.

The regular expressions and templates here are valid in both Python and PostgreSQL, so that both
target databases use one definition. A template has the syntax of PostgreSQL's `to_char`, plus `~`,
which replaces the next leading zero with a space, or removes a fraction that is all zeros.
"""

import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from packtrain_ssis.tsql.errors import UnsupportedError
from packtrain_ssis.tsql.types.sql_types import SqlType

type Substitution = tuple[str, str]
"""A regular expression and its replacement."""

_MONTH_NAMES = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September",
    "October", "November", "December",
)  # fmt: skip
_DAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")

# The date template and time template of each style. `{}` is the fraction of a second.
_STYLE_TEMPLATES = frozendict(
    {
        0: ("Mon ~DD YYYY", " ~HH12:MIAM"),
        20: ("YYYY-MM-DD", " HH24:MI:SS"),
        21: ("YYYY-MM-DD", " HH24:MI:SS{}"),
        23: ("YYYY-MM-DD", ""),
        101: ("MM/DD/YYYY", ""),
        102: ("YYYY.MM.DD", ""),
        103: ("DD/MM/YYYY", ""),
        104: ("DD.MM.YYYY", ""),
        105: ("DD-MM-YYYY", ""),
        106: ("DD Mon YYYY", ""),
        107: ("Mon DD, YYYY", ""),
        108: ("", "HH24:MI:SS"),
        110: ("MM-DD-YYYY", ""),
        111: ("YYYY/MM/DD", ""),
        112: ("YYYYMMDD", ""),
        126: ("YYYY-MM-DD", '"T"HH24:MI:SS~{}'),
    }
)
_STYLE_ALIASES = frozendict({100: 0, 120: 20, 121: 21, 25: 21, 24: 108, 8: 108})
_DAY_FIRST_STYLES = (3, 4, 5, 103, 104, 105)
_YEAR_FIRST_STYLES = (2, 11)
TILDE_SUBSTITUTIONS = ((r"~\.0+$", ""), ("~0", " "), ("~", ""))
"""The substitutions that apply `~` to formatted text."""

_DOTNET_SPECIFIERS = frozendict(
    {
        "yyyy": "YYYY",
        "yy": "YY",
        "MMMM": "FMMonth",
        "MMM": "Mon",
        "MM": "MM",
        "dddd": "FMDay",
        "ddd": "Dy",
        "dd": "DD",
        "HH": "HH24",
        "hh": "HH12",
        "mm": "MI",
        "ss": "SS",
        "fff": "MS",
        "tt": "AM",
    }
)

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_DAY = (
    r"(?!0000)(?:\d{4}-(?:(?:0?[1-9]|1[0-2])-(?:0?[1-9]|1\d|2[0-8])"
    rf"|(?:0?[13-9]|1[0-2])-(?:29|30)|(?:0?[13578]|1[02])-31)|{_LEAP_YEAR}-0?2-29)"
)
_MINUTES = r":[0-5]?\d(?::[0-5]?\d(?:\.\d{1,9})?)?"
CANONICAL_PATTERN = (
    rf"^{_DAY}(?: (?:[01]?\d|2[0-3]){_MINUTES}| (?:0?[1-9]|1[0-2]){_MINUTES} ?[ap]m)?$"
)
"""A valid date as year-month-day, with an optional time."""


def apply_substitutions(text: str, substitutions: Iterable[Substitution]) -> str:
    """Return `text` after each of `substitutions`, in order."""
    for pattern, replacement in substitutions:
        text = re.sub(pattern, replacement, text)
    return text


def validate_input_style(style: int | None) -> None:
    """Raise `UnsupportedError` unless text can be parsed with `style`."""
    if style not in (None, 127):
        _get_style_templates(style)


def get_date_substitutions(style: int | None) -> list[Substitution]:
    """Return the substitutions that turn trimmed, lower-case text into `CANONICAL_PATTERN`.

    `style` determines the order of the fields in an ambiguous date. Between substitutions, a
    leading `~` marks a year that may have two digits.
    """
    validate_input_style(style)
    substitutions = [
        (" +", " "),
        (r"(\d)t(\d)", r"\1 \2"),
        (r"(:\d\d(?:\.\d+)?) ?(?:z|[-+]\d\d:\d\d)$", r"\1"),
        (r"(:\d\d:\d\d):(\d{3})(?!\d)", r"\1.\2"),
        (r"^(?=\d\d?:)", "1900-1-1 "),
        ("^$", "1900-1-1"),
        (r"^(\d{4})$", r"\1-1-1"),
        (r"^(\d{4}|\d\d)(\d\d)(\d\d)(?!\d)", r"~\1-\2-\3"),
        (r"^(\d{4})[/.](\d\d?)[/.]", r"\1-\2-"),
    ]
    if style in _YEAR_FIRST_STYLES:
        substitutions.append((r"^(\d\d)[/.](\d\d?)[/.]", r"~\1-\2-"))
    month_and_day = r"\2-\1" if style in _DAY_FIRST_STYLES else r"\1-\2"
    substitutions += [
        (r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)(?!\d)", rf"~\3-{month_and_day}"),
        (r"^([a-z]+) (\d\d?),? (\d{4}|\d\d)(?!\d)", r"~\3-\1-\2"),
        (r"^(\d\d?)[- /]?([a-z]+)[-, /]*(\d{4}|\d\d)(?!\d)", r"~\3-\2-\1"),
        (r"^([a-z]+),? (\d{4})(?!\d)", r"\2-\1-1"),
        (r"^(\d{4})[ /]([a-z]+)[ /]", r"\1-\2-"),
        (r"^~(?=[0-4]\d-)", "20"),
        (r"^~(?=\d\d-)", "19"),
        ("^~", ""),
    ]
    for number, name in enumerate(_MONTH_NAMES, 1):
        substitutions.append((f"-(?:{name.lower()}|{name[:3].lower()})-", f"-{number}-"))
    return substitutions


def parse_datetime(text: str, style: int | None) -> datetime:
    """Parse `text` as CONVERT does with `style`, or raise `ValueError`."""
    text = text.strip(" ").lower()
    if not re.match(CANONICAL_PATTERN, text):
        text = apply_substitutions(text, get_date_substitutions(style))
        if not re.match(CANONICAL_PATTERN, text):
            raise ValueError
    before_fraction, fraction = re.findall(r"([^.]*)(\.\d+)?", text)[0]
    numbers = map(int, re.findall(r"\d+", before_fraction))
    year, month, day, hour, minute, second = (*numbers, 0, 0, 0)[:6]
    if text.endswith("am"):
        hour %= 12
    elif text.endswith("pm"):
        hour = hour % 12 + 12
    timestamp = datetime(year, month, day, hour, minute, second)
    return timestamp + timedelta(seconds=float(fraction or 0))


def _get_style_templates(style: int | None) -> tuple[str, str]:
    """Return the date template and the time template of `style`."""
    number = _STYLE_ALIASES.get(style or 0, style or 0)
    if number in _STYLE_TEMPLATES:
        return _STYLE_TEMPLATES[number]
    if 0 < number <= 12 and number + 100 in _STYLE_TEMPLATES:
        date_template = _STYLE_TEMPLATES[number + 100][0]
        return date_template.replace("YYYY", "YY"), ""
    raise UnsupportedError(f"the date style {style}")


def get_style_template(source: SqlType, style: int | None) -> str:
    """Return the template with which CONVERT formats a value of type `source` in `style`."""
    if source.name in ("datetime", "smalldatetime"):
        date_template, time_template = _get_style_templates(style)
        fraction_digits = 3
    else:
        date_template, time_template = _get_style_templates(21 if style is None else style)
        fraction_digits = source.scale or 0
    time_template = time_template.format(_get_fraction_template(fraction_digits))
    if source.name == "date":
        template = date_template
    elif source.name == "time":
        template = time_template.lstrip(' "T~')
    else:
        template = date_template + time_template
    if not template:
        raise UnsupportedError(f"the style {style} for a {source.name}")
    return template


def _get_fraction_template(digit_count: int) -> str:
    if digit_count == 0:
        return ""
    if digit_count == 7:
        return ".US0"  # both databases store only microseconds
    return f".FF{digit_count}"


def translate_dotnet_format(pattern: str) -> str:
    """Return the template for `pattern`, a .NET custom format string as FORMAT takes it."""
    specifiers = [match[0] for match in re.finditer(r"(.)\1*", pattern, re.DOTALL)]
    for specifier in specifiers:
        is_literal = specifier[0] in "-/:., _T" and len(pattern) > 1
        if specifier not in _DOTNET_SPECIFIERS and not is_literal:
            raise UnsupportedError(f"the format '{pattern}'")
    fields = (_DOTNET_SPECIFIERS.get(specifier, f'"{specifier}"') for specifier in specifiers)
    return '""'.join(fields)


def format_datetime(timestamp: datetime, template: str) -> str:
    """Format `timestamp` with `template`."""
    month_name = _MONTH_NAMES[timestamp.month - 1]
    day_name = _DAY_NAMES[timestamp.weekday()]
    microseconds = f"{timestamp:%f}"
    fields = {
        "YYYY": f"{timestamp.year:04}",
        "YY": f"{timestamp.year % 100:02}",
        "FMMonth": month_name,
        "Mon": month_name[:3],
        "MM": f"{timestamp:%m}",
        "FMDay": day_name,
        "Dy": day_name[:3],
        "DD": f"{timestamp:%d}",
        "HH24": f"{timestamp:%H}",
        "HH12": f"{timestamp:%I}",
        "MI": f"{timestamp:%M}",
        "SS": f"{timestamp:%S}",
        "MS": microseconds[:3],
        "US": microseconds,
        "AM": "AM" if timestamp.hour < 12 else "PM",
        **{f"FF{digits}": microseconds[:digits] for digits in range(1, 7)},
    }
    literal_or_field = f'"([^"]*)"|{"|".join(fields)}'
    text = re.sub(literal_or_field, lambda match: fields.get(match[0], match[1]), template)
    return apply_substitutions(text, TILDE_SUBSTITUTIONS)
