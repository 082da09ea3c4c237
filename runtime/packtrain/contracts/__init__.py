"""The interfaces that plugins implement, and those that they receive."""

from packtrain.contracts.connection import Connection, Database, Session, SessionEffects
from packtrain.contracts.context import Context, FileListing, FileState, Logger, Variables
from packtrain.contracts.definition_loader import DefinitionLoader
from packtrain.contracts.executor import Executor, Phase, Worker
from packtrain.contracts.package_format import Format, Reading
from packtrain.contracts.subscriber import Gap, Subscriber
from packtrain.contracts.task import TaskType
lazy from packtrain.contracts.channel import Channel, ChannelContext, ChannelMessage, DeliveryError
lazy from packtrain.contracts.coordination import Decision
lazy from packtrain.contracts.database_session import DatabaseSession
lazy from packtrain.contracts.network_connection import (
    ServerConnection,
    TlsServerConnection,
    format_os_error,
)
lazy from packtrain.contracts.urls import split_login

__all__ = [
    "Channel",
    "ChannelContext",
    "ChannelMessage",
    "Connection",
    "Context",
    "Database",
    "DatabaseSession",
    "Decision",
    "DefinitionLoader",
    "DeliveryError",
    "Executor",
    "FileListing",
    "FileState",
    "Format",
    "Gap",
    "Logger",
    "Phase",
    "Reading",
    "ServerConnection",
    "Session",
    "SessionEffects",
    "Subscriber",
    "TaskType",
    "TlsServerConnection",
    "Variables",
    "Worker",
    "format_os_error",
    "split_login",
]
