"""A typed class for each built-in task: `Task(Sql(...))` is equivalent to `Task(sql={...})`.

The keywords are the task's settings. Importing this module loads no plugin.
"""

from typing import TYPE_CHECKING, Any, Unpack

from packtrain.model import Action

if TYPE_CHECKING:
    from packtrain.model import keywords


class _BuiltInAction(Action):
    """An action whose type key is the name of its class."""

    __slots__ = ()

    def __init__(self, settings: Any) -> None:
        super().__init__(type(self).__name__.lower(), settings)


class Approval(_BuiltInAction):
    """Waits until a person approves or rejects a request."""

    def __init__(self, **settings: Unpack[keywords.ApprovalKeys]) -> None:
        super().__init__(settings)


class Fail(_BuiltInAction):
    """Fails, with a message."""

    def __init__(self, **settings: Unpack[keywords.FailKeys]) -> None:
        super().__init__(settings)


class File(_BuiltInAction):
    """Copies, moves or deletes files, or creates a directory."""

    def __init__(self, **settings: Unpack[keywords.FileKeys]) -> None:
        super().__init__(settings)


class Flow(_BuiltInAction):
    """Moves rows through `steps`, which may be those of `packtrain.steps`."""

    def __init__(self, steps: keywords.FlowValue) -> None:
        super().__init__(steps)


class Http(_BuiltInAction):
    """Sends an HTTP request."""

    def __init__(self, **settings: Unpack[keywords.HttpKeys]) -> None:
        super().__init__(settings)


class Log(_BuiltInAction):
    """Writes a line to the log."""

    def __init__(self, **settings: Unpack[keywords.LogKeys]) -> None:
        super().__init__(settings)


class Mail(_BuiltInAction):
    """Sends mail."""

    def __init__(self, **settings: Unpack[keywords.MailKeys]) -> None:
        super().__init__(settings)


class Maintenance(_BuiltInAction):
    """Backs up, checks or optimizes a database."""

    def __init__(self, **settings: Unpack[keywords.MaintenanceKeys]) -> None:
        super().__init__(settings)


class Process(_BuiltInAction):
    """Runs a program."""

    def __init__(self, **settings: Unpack[keywords.ProcessKeys]) -> None:
        super().__init__(settings)


class Python(_BuiltInAction):
    """Calls a function with `arguments`."""

    def __init__(self, **settings: Unpack[keywords.PythonKeys]) -> None:
        super().__init__(settings)


class Set(_BuiltInAction):
    """Assigns expressions to variables, in order."""

    def __init__(self, assignments: keywords.SetValue) -> None:
        super().__init__(assignments)


class Signal(_BuiltInAction):
    """Sends a signal."""

    def __init__(self, **settings: Unpack[keywords.SignalKeys]) -> None:
        super().__init__(settings)


class Sql(_BuiltInAction):
    """Runs a SQL statement or script."""

    def __init__(self, **settings: Unpack[keywords.SqlKeys]) -> None:
        super().__init__(settings)


class Transfer(_BuiltInAction):
    """Moves files to or from an FTP or SFTP server."""

    def __init__(self, **settings: Unpack[keywords.TransferKeys]) -> None:
        super().__init__(settings)


class Wait(_BuiltInAction):
    """Waits for a time, a file or a signal."""

    def __init__(self, **settings: Unpack[keywords.WaitKeys]) -> None:
        super().__init__(settings)
