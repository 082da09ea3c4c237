"""Readers for the File System and FTP tasks."""

from packtrain_ssis.control_flow.assignments import read_boolean_setting
from packtrain_ssis.control_flow.tasks.common_settings import (
    get_file_validation_delay,
    resolve_path,
)
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    concatenate,
    omit_defaults,
)

_INTO_DIRECTORY = "\\"
"""A `file` task puts the source inside a destination that ends in a separator."""
_AS_DIRECTORY = "\\."
"""With this suffix, the destination is the copied or moved directory itself."""
# Each value is the operation's key, its `only` filter, and the suffix of its destination path.
_FILE_OPERATIONS: dict[str, tuple[str, str | None, str | None]] = {
    "CopyFile": ("copy", "files", ""),
    "MoveFile": ("move", "files", _INTO_DIRECTORY),
    "RenameFile": ("move", "files", ""),
    "DeleteFile": ("delete", "files", None),
    "CopyDirectory": ("copy", "folders", _AS_DIRECTORY),
    "MoveDirectory": ("move", "folders", _AS_DIRECTORY),
    "DeleteDirectory": ("delete", "folders", None),
    "DeleteDirectoryContent": ("clear", None, None),
    "CreateDirectory": ("make_folder", None, None),
}
_LOCAL_FTP_OPERATIONS = {"DeleteLocal": "DeleteFile", "MakeDirLocal": "CreateDirectory"}
_REMOTE_FTP_OPERATIONS = {
    "Send": "upload",
    "Receive": "download",
    "DeleteRemote": "delete",
    "MakeDirRemote": "make_folder",
    "RemoveDirRemote": "remove_folder",
}


def read_file_system(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the File System task `node` into a `file` task."""
    data = node.require_child("ObjectData", "FileSystemData")
    data.ignore("OperationName", "TaskOperationName", "TaskFileAttributes")
    operation, only, suffix = data.get_choice(
        "TaskOperationType", _FILE_OPERATIONS, _FILE_OPERATIONS["CopyFile"]
    )

    def read_path(side: str) -> Setting:
        is_variable = data.get_flag(f"TaskIs{side}Variable")
        reference = context.get_setting(node, side, data.get(f"Task{side}Path"))
        if isinstance(reference, str):
            return resolve_path(reference, is_variable, data, context)
        # An expression computes the reference. A computed variable name cannot be translated.
        # Otherwise SSIS treats the result as a connection name, or as a path if it is one.
        if is_variable:
            raise UnsupportedError(f"unsupported expression on {side}", "", node.location)
        return reference

    settings: RawSettings = {operation: read_path("Source"), "only": only}
    raw_overwrite = data.get("TaskOverwriteDestFile")
    overwrites = read_boolean_setting(node, "OverwriteDestinationFile", raw_overwrite, context)
    if suffix is None:
        node.ignore_properties("Destination")
        data.ignore("TaskDestinationPath", "TaskIsDestinationVariable")
    else:
        destination = read_path("Destination")
        settings["to"] = concatenate(destination, suffix) if suffix else destination
        settings["overwrite"] = overwrites
    return get_file_validation_delay(context) | {"file": omit_defaults(settings, overwrite=False)}


def read_ftp(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the FTP task `node` into a `transfer` task, or `file` for a local operation."""
    data = node.require_child("ObjectData", "FtpData")
    data.ignore("TaskOperationName", "StopOnFailure")
    operation = data.get_choice(
        "TaskOperationType",
        {name: name for name in _REMOTE_FTP_OPERATIONS | _LOCAL_FTP_OPERATIONS},
        "Send",
    )
    is_ascii = data.get_flag("TaskTransferAscii")
    overwrite = read_boolean_setting(
        node, "OverwriteDestination", data.get("TaskOverwriteDest"), context
    )
    local_name = context.get_constant(node, "LocalPath", data.get("TaskLocalPath"))
    remote_path = context.get_setting(node, "RemotePath", data.get("TaskRemotePath"))
    is_local_variable = data.get_flag("TaskIsLocalPathVar")
    server = data.get("ConnectionName")
    if data.get_flag("TaskIsRemotePathVar") and operation not in _LOCAL_FTP_OPERATIONS:
        variable = context.get_constant(node, "RemotePath", data.get("TaskRemotePath"))
        remote_path = context.reference_variable(variable, data)
    if operation in _LOCAL_FTP_OPERATIONS:
        key, only, _ = _FILE_OPERATIONS[_LOCAL_FTP_OPERATIONS[operation]]
        local_path = resolve_path(local_name, is_local_variable, data, context)
        return get_file_validation_delay(context) | {
            "file": omit_defaults({key: local_path, "only": only})
        }
    settings: RawSettings = {
        "connection": context.get_manager(server, "FTP").name,
        _REMOTE_FTP_OPERATIONS[operation]: remote_path,
    }
    options = {
        key: value for key, value in (("overwrite", overwrite), ("ascii", is_ascii)) if value
    }
    if operation == "Send":
        local_path = resolve_path(local_name, is_local_variable, data, context)
        settings |= {"upload": local_path, "to": concatenate(remote_path, "/"), **options}
    elif operation == "Receive":
        local_path = resolve_path(local_name, is_local_variable, data, context)
        settings |= {"to": concatenate(local_path, _INTO_DIRECTORY), **options}
    return get_file_validation_delay(context) | {"transfer": settings}
