"""Replaces passwords with parameters, because a converted project goes into version control."""

import re
from dataclasses import dataclass, field
from functools import partial

from packtrain_sql.odbc.connection_strings import parse_pairs
from packtrain_ssis.control_flow.connections import get_manager_parameter_name
from packtrain_ssis.control_flow.declarations import declare_secret
from packtrain_ssis.translation import password_detection
from packtrain_ssis.translation.output_values import (
    RawSettings,
    Setting,
    create_expression,
    iterate_executables,
)
from packtrain_ssis.translation.password_detection import (
    StringDeclaration,
    find_referenced_names,
    replace_passwords,
)

_RETAINED_KEYS = ("env", "description")


def redact(project: RawSettings, packages: dict[str, RawSettings]) -> list[str]:
    """Remove the passwords from `project` and `packages`, in place.

    Return `name (ENVIRONMENT_VARIABLE)` for each parameter that replaces one.
    """
    files = [project, *packages.values()]
    password_names = password_detection.find_password_names(files)
    bound_names = _find_bound_names(files)
    required_secrets: list[str] = []
    for name, raw_settings in [("", project), *packages.items()]:
        redactor = _Redactor(name, password_names, bound_names)
        redactor.apply(raw_settings)
        for parameter, declaration in redactor.parameters.items():
            required_secrets.append(f"{parameter} ({declaration['env']})")
    return required_secrets


@dataclass
class _Redactor:
    """Redacts the file of `package`, or the project file if that is empty.

    `password_names` are used as passwords, and `bound_names` can reach a child package's parameter.
    `parameters` collects the generated declarations.
    """

    package: str
    password_names: set[str]
    bound_names: set[str]
    parameters: RawSettings = field(default_factory=dict)

    def apply(self, raw_settings: RawSettings) -> None:
        """Redact `raw_settings` in place, and add the generated parameters to it."""
        for name, settings in raw_settings.get("connections", {}).items():
            self._redact_connection(get_manager_parameter_name(name, "Password"), settings)
        for executable in iterate_executables(raw_settings):
            for string in list(password_detection.iterate_string_declarations(executable)):
                declaration = string.declaration | self._redact_declaration(string)
                if declaration != string.declaration:
                    executable[string.kind][string.name] = declaration
            for key in password_detection.PROCESS_TASK_KEYS:
                arguments = executable.get(key, {}).get("arguments")
                if arguments:
                    executable[key]["arguments"] = replace_passwords(
                        arguments, self._declare_unique_parameter
                    )
        # The new parameters come first, because the existing ones may reference them.
        raw_settings["parameters"] = (
            self.parameters | raw_settings.get("parameters", {}) | self.parameters
        )

    def _declare_parameter(self, name: str, variable: str = "") -> str:
        """Declare the parameter `name` for a password in `variable`, and return a reference."""
        # A sensitive value cannot be bound to a child's non-sensitive parameter.
        self.parameters[name] = declare_secret(name) | {
            "sensitive": variable not in self.bound_names
        }
        return f"@[{name}]"

    def _declare_unique_parameter(self, variable: str = "") -> str:
        name = f"{self.package} {variable} password".strip().replace("  ", " ")
        if name in self.parameters:
            name += f" {len(self.parameters) + 1}"
        return self._declare_parameter(name, variable)

    def _redact_connection(self, parameter: str, settings: RawSettings) -> None:
        """Replace the password in the connection `settings` with a reference to `parameter`."""
        text = settings.get("connection_string")
        password = settings.get("password")
        is_saved = bool(password and not find_referenced_names(password))
        if isinstance(text, dict):
            settings["connection_string"] = replace_passwords(
                text, lambda: self._declare_parameter(parameter)
            )
        elif text:
            all_pairs = list(parse_pairs(text))
            retained_pairs = [
                pair for pair in all_pairs if pair[0].casefold() not in ("password", "pwd")
            ]
            if retained_pairs != all_pairs:
                settings["connection_string"] = "".join(
                    _format_pair(*pair) for pair in retained_pairs
                )
                is_saved |= not password
        if is_saved:
            settings["password"] = create_expression(self._declare_parameter(parameter))

    def _redact_declaration(self, string: StringDeclaration) -> RawSettings:
        """Return the keys to change in the declaration `string` to remove its passwords.

        A parameter needs none, because its entry in `parameters` replaces it.
        """
        name = string.name.rpartition("::")[2]
        value = string.value
        is_literal_password = (
            string.is_password(self.password_names)
            and bool(value)
            and not find_referenced_names(value)
        )
        if string.kind == "parameters":
            is_sensitive = string.declaration.get("sensitive")
            embedded_passwords = password_detection.find_passwords(value)
            if is_literal_password or embedded_passwords or (is_sensitive and value):
                self._declare_parameter(string.name, "" if is_sensitive else name)
                retained = {
                    key: item for key, item in string.declaration.items() if key in _RETAINED_KEYS
                }
                if embedded_passwords:
                    example = str(value)
                    for password in embedded_passwords:
                        example = example.replace(password, "...")
                    retained.setdefault("description", f"Such as {example}")
                self.parameters[string.name] |= retained
            return {}
        create_reference = partial(self._declare_unique_parameter, name)
        redacted: Setting
        if is_literal_password:
            redacted = create_expression(create_reference())
        else:
            redacted = replace_passwords(value, create_reference)
        if isinstance(redacted, str) or redacted == value:
            return {}
        return redacted if "expr" in string.declaration else {string.key: redacted}


def _format_pair(key: str, value: str) -> str:
    is_safe = not re.search(r"""[;{"']|^\s|\s$""", value)
    return f"{key}={value};" if is_safe else f"{key}={{{value.replace('}', '}}')}}};"


def _find_bound_names(files: list[RawSettings]) -> set[str]:
    """Return the unqualified names in `files` whose values can reach a child's parameter."""
    sources: dict[str, set[str]] = {}
    for name, text in password_detection.iterate_variable_expressions(files):
        sources.setdefault(name, set()).update(find_referenced_names(create_expression(text)))
    bound_names: set[str] = set()
    for raw_settings in files:
        for executable in iterate_executables(raw_settings):
            for binding in executable.get("package", {}).get("parameters", {}).values():
                bound_names |= find_referenced_names(binding)
    pending = list(bound_names)
    while pending:
        new_names = sources.get(pending.pop(), set()) - bound_names
        pending += new_names
        bound_names |= new_names
    return bound_names
