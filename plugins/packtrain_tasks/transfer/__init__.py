"""The `transfer` task, and connections to FTP and SFTP servers."""

from packtrain_tasks.transfer.connections import FtpServer, SftpServer
from packtrain_tasks.transfer.task import Transfer

__all__ = ["FtpServer", "SftpServer", "Transfer"]
