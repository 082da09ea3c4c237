"""Validating and resolving the kinds of setting that several task types have."""

from pydantic import BeforeValidator

from packtrain import Connection, Context, TaskError
from packtrain.model import Settings

OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
"""Accepts a single value in place of a list."""


def get_exclusive_field(settings: Settings, *fields: str, required: bool = True) -> str:
    """Return which of the mutually exclusive `fields` is set in `settings`.

    Raise ValueError if several are set. If none is, raise if `required`, or else return "".
    """
    set_fields = [field for field in fields if getattr(settings, field) is not None]
    if len(set_fields) > 1:
        first, second = (field.rstrip("_") for field in set_fields[:2])
        raise ValueError(f"'{first}' and '{second}' cannot be used together")
    if set_fields:
        return set_fields[0]
    if required:
        raise ValueError(f"expected one of {', '.join(field.rstrip('_') for field in fields)}")
    return ""


async def get_connection_settings[C: Connection](
    ctx: Context, name: str, connection_type: type[C], schemes: str
) -> C:
    """Return the settings of connection `name`, which must be of `connection_type`.

    `schemes` lists the valid URL schemes, for the error message.
    """
    connection = await ctx.connection_settings(name)
    if not isinstance(connection, connection_type):
        raise TaskError(f"the URL of connection '{name}' must start with {schemes}")
    return connection
