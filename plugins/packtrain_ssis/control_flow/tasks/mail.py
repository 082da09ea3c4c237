"""The reader for the Send Mail task."""

from packtrain_ssis.control_flow.tasks.common_settings import (
    SOURCE_TYPES,
    get_file_path,
    get_file_validation_delay,
)
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import RawSettings, omit_defaults

_HEADERS = {
    "from": ("FromLine", "From"),
    "to": ("ToLine", "To"),
    "cc": ("CCLine", "CC"),
    "bcc": ("BCCLine", "BCC"),
    "subject": ("Subject", "Subject"),
}
_PRIORITIES = {
    "High": "high",
    "Normal": "normal",
    "Low": "low",
    "1": "high",
    "3": "normal",
    "5": "low",
}


def read_mail(node: Node, context: TranslationContext) -> RawSettings:
    """Translate the Send Mail task `node` into a `mail` task."""
    data = node.require_child("ObjectData", "SendMailTaskData")
    server = context.get_constant(node, "SmtpConnection", data.get("SMTPServer"))
    settings: RawSettings = {"connection": context.get_manager(server, "SMTP").name}
    for key, (name, attribute) in _HEADERS.items():
        settings[key] = context.get_setting(node, name, data.get(attribute))
    kind = data.get_choice("MessageSourceType", SOURCE_TYPES, "text")
    saved = data.get("MessageSource")
    if kind == "text":
        settings["body"] = context.get_setting(node, "MessageSource", saved)
    elif kind == "variable":
        settings["body"] = context.reference_variable(
            context.get_constant(node, "MessageSource", saved), data
        )
    else:
        settings["body_file"] = get_file_path(
            context.get_constant(node, "MessageSource", saved), context
        )
    files = "|".join(attachment.get("FileName") for attachment in data.get_children("Attachments"))
    settings["attachments"] = context.get_setting(node, "FileAttachments", files)
    priority = context.get_constant(node, "Priority", data.get("Priority", "Normal"))
    settings["priority"] = data.parse_choice("Priority", priority, _PRIORITIES)
    defaults = dict.fromkeys(("to", "cc", "bcc", "attachments"), "")
    settings = omit_defaults(settings, priority="normal", **defaults)
    return get_file_validation_delay(context) | {"mail": settings}
