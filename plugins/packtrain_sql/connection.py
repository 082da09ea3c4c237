"""The base class of the settings of every SQL connection."""

from importlib.util import find_spec

from packtrain import Context, TaskError
from packtrain.contracts import Database
from packtrain_sql.script.splitter import LONG_SCRIPT_LENGTH


class SqlDatabase(Database):
    """The settings of a connection whose sessions implement `SqlSession`."""

    @property
    def max_inline_script_length(self) -> int:
        """The length, in characters, above which `is_read_only_script` must run in a thread."""
        return LONG_SCRIPT_LENGTH

    def is_read_only_script(self, script: str) -> bool:
        """Return True if `script` certainly writes nothing. On a server, any function may write."""
        return False


async def get_database(ctx: Context, connection_name: str) -> SqlDatabase:
    """Return the settings of `connection_name`. Raise `TaskError` if it is not a SQL database."""
    settings = await ctx.connection_settings(connection_name, to_connect=False)
    if not isinstance(settings, SqlDatabase):
        raise TaskError(f"the connection '{connection_name}' is not a SQL database")
    return settings


def require_driver(module_name: str, extra: str) -> None:
    """Raise a `TaskError` that names `extra` if the module `module_name` is not installed."""
    if find_spec(module_name) is None:
        raise TaskError(f"this connection needs {module_name}: pip install 'packtrain[{extra}]'")
