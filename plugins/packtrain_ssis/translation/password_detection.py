"""Detects plain-text passwords in a package that SSIS does not mark as sensitive."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    create_expression,
    expand_declaration,
    format_operand,
    iterate_executables,
)

PROCESS_TASK_KEYS = ("process", "ssis.dtexec")
_MIN_PASSWORD_LENGTH = 4
_PASSWORD_NAME = re.compile(r"(?i)(password|passwd|pwd|secret|api_?key)$")
_VARIABLE_REFERENCE = r"@(?:\[(?:[^\]:]+::)?([^\]]+)\]|(\w+))"
# These match expression source, in which string literals escape backslashes and quotes.
_PASSWORD_REFERENCE = re.compile(
    rf"(?i)\b(?:password|pwd)=(?:[{{']|\\\")?\"\s*\+\s*{_VARIABLE_REFERENCE}"
)
_PASSWORD_LITERAL = re.compile(
    r"""(?ix)
    (?P<before>(?:[;"]\ *(?:password|pwd)\ *=\ *+|(?P<option>[\ "][/-](?:de|decrypt|password)\ +))
               (?P<quote>\\"|[{'])?)
    (?P<password>(?(quote)(?:[^"\\]|\\.){1,256}?(?=(?:\\"|[}'])[;\ "])
                 |(?(option)(?:[^\ "\\]|\\\\)+|(?!\\"|[{']")(?:[^;"\\]|\\.)+)))
    """
)


class StringDeclaration(NamedTuple):
    """A variable or parameter of type string. `kind` is `variables` or `parameters`."""

    kind: str
    name: str
    declaration: RawSettings

    @property
    def key(self) -> str:
        """The key in `declaration` that contains the value."""
        return "default" if self.kind == "parameters" else "value"

    @property
    def value(self) -> Setting:
        """The expression if there is one, and otherwise the declared value."""
        expression = self.declaration.get("expr")
        return create_expression(expression) if expression else self.declaration.get(self.key) or ""

    def is_password(self, password_names: set[str]) -> bool:
        """Return whether `name` is in `password_names`, or looks like the name of a password."""
        is_flag = isinstance(self.value, str) and 0 < len(self.value) < _MIN_PASSWORD_LENGTH
        return self.name in password_names or bool(_PASSWORD_NAME.search(self.name) and not is_flag)


def iterate_string_declarations(executable: RawSettings) -> Iterator[StringDeclaration]:
    """Yield the string parameters and variables that `executable` declares."""
    for kind, key in (("parameters", "default"), ("variables", "value")):
        for name, raw_settings in executable.get(kind, {}).items():
            declaration = expand_declaration(raw_settings, key)
            if declaration["type"] == "string":
                yield StringDeclaration(kind, name, declaration)


def add_masking_parameters(package: RawSettings, project_parameters: RawSettings) -> RawSettings:
    """Return `package` with a sensitive parameter for each password, so that a run masks it.

    The passwords in `project_parameters` are included. Marking the original variables as sensitive
    would prevent them from being bound to a child package's parameters.
    """
    password_names = find_password_names([package])
    secrets: list[Setting] = []
    owners = [("$Project", {"parameters": project_parameters})]
    owners += [("$Package", executable) for executable in iterate_executables(package)]
    for namespace, executable in owners:
        for string in iterate_string_declarations(executable):
            if string.declaration.get("sensitive") or string.declaration.get("required"):
                continue
            is_password = string.is_password(password_names)
            if is_password and string.kind == "parameters":
                # Use a reference, because a run can override the default.
                secrets.append(create_expression(f"@[{namespace}::{string.name}]"))
            elif is_password and "expr" not in string.declaration:
                secrets.append(string.value)
            secrets += find_passwords(string.value)
        for key in PROCESS_TASK_KEYS:
            if key in executable:
                secrets += find_passwords(executable[key].get("arguments", ""))
    for connection in package.get("connections", {}).values():
        connection_string = connection.get("connection_string")
        if isinstance(connection_string, dict):  # An error message may quote the expression.
            secrets += find_passwords(connection_string)
    masking_parameters = {
        f"Password {number}": {"type": "string", "default": value, "sensitive": True}
        for number, value in enumerate(filter(None, secrets), 1)
    }
    return package | {"parameters": package.get("parameters", {}) | masking_parameters}


def find_passwords(setting: Setting) -> list[str]:
    """Return the literal passwords in the connection strings and dtexec options in `setting`."""
    matches = _PASSWORD_LITERAL.finditer(format_operand(setting))
    return [re.sub(r"\\(.)", r"\1", match["password"]) for match in matches]


def replace_passwords(setting: Setting, create_reference: Callable[[], str]) -> Setting:
    """Replace each literal password in `setting` with the result of `create_reference()`."""
    if not find_passwords(setting):
        return setting
    text = format_operand(setting) if isinstance(setting, str) else setting["expr"]
    text = _PASSWORD_LITERAL.sub(
        lambda match: f'{match["before"]}" + {create_reference()} + "', text
    )
    return create_expression(text.removesuffix(' + ""'))


def find_password_names(files: list[RawSettings]) -> set[str]:
    """Return the unqualified names of the variables and parameters used as passwords in `files`."""
    names: set[str] = set()
    expressions = [expression for _, expression in iterate_variable_expressions(files)]
    for raw_settings in files:
        for connection in raw_settings.get("connections", {}).values():
            names |= find_referenced_names(connection.get("password", ""))
            expressions.append(format_operand(connection.get("connection_string", "")))
    for expression in expressions:
        names.update("".join(groups) for groups in _PASSWORD_REFERENCE.findall(expression))
    return names


def find_referenced_names(setting: Setting) -> set[str]:
    """Return the unqualified names of the variables and parameters that `setting` reads."""
    if isinstance(setting, str):
        return set()
    return {"".join(groups) for groups in re.findall(_VARIABLE_REFERENCE, setting["expr"])}


def iterate_variable_expressions(files: list[RawSettings]) -> Iterator[tuple[str, str]]:
    """Yield `(unqualified name, expression)` for each computed or assigned variable in `files`."""
    for raw_settings in files:
        for executable in iterate_executables(raw_settings):
            expressions = {
                string.name: string.declaration["expr"]
                for string in iterate_string_declarations(executable)
                if "expr" in string.declaration
            }
            for name, expression in (expressions | executable.get("set", {})).items():
                yield name.rpartition("::")[2], expression
