"""The command `protect`."""

import os
import sys
from pathlib import Path

import click

from packtrain import system
from packtrain.cli import output
from packtrain.errors import RefusedError
from packtrain.loading import Plugins, encryption, project_files


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--output", "output_file", type=Path, help="Write here instead of to FILE.")
@click.option("--remove", is_flag=True, help="Decrypt FILE instead.")
def protect(file: Path, output_file: Path | None, remove: bool) -> None:
    """Encrypt a package file with a password.

    The password is taken from PACKTRAIN_PASSWORD, or else asked for, or read from standard input.
    """
    content = project_files.read_content(file)
    if encryption.is_protected(content) != remove:
        raise RefusedError(f"{file} is {'not' if remove else 'already'} protected")
    if output_file and output_file.exists() and not output_file.samefile(file):
        raise RefusedError(f"{output_file} exists already")
    if remove:
        content = encryption.unprotect(content, _read_password(confirm=False), file)
    else:
        # Raises on a definition error, which is easier to fix before the file is encrypted.
        project_files.read_package(file, content, Plugins().tasks)
        content = encryption.protect(content, _read_password(confirm=True))
    output_file = (output_file or file).resolve()
    try:
        system.write_atomically(output_file, content, file.stat().st_mode & 0o777)
    except OSError as error:
        raise RefusedError(f"cannot write {output_file}: {error.strerror}") from None
    output.print_line(f"{output_file} is {'no longer' if remove else 'now'} protected")


def _read_password(*, confirm: bool) -> str:
    password = os.environ.get("PACKTRAIN_PASSWORD")
    if not password and sys.stdin.isatty():
        password = click.prompt("Password", hide_input=True, confirmation_prompt=confirm)
    if not password:
        password = sys.stdin.readline().rstrip("\r\n")
    if not password:
        raise RefusedError("no password was given; set PACKTRAIN_PASSWORD, or type or pipe one")
    return password
