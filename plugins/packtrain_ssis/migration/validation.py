"""Validates a translated package offline, and reports the errors as blockers."""

from collections import ChainMap
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

from packtrain import DefinitionError, Package, PacktrainError, Project, Runtime
from packtrain.errors import Problem
from packtrain_ssis.errors import Blocker
from packtrain_ssis.formats import PackageLoader
from packtrain_ssis.project import SsisProject, Translation
from packtrain_ssis.translation import password_detection
from packtrain_ssis.translation.output_values import (
    RawSettings,
    copy_settings,
    create_expression,
    expand_declaration,
    iterate_executables,
)

_UNKNOWN_PARAMETER = "Not known yet"
"""A parameter without a value, which represents any value that is known only at run time."""
_PLACEHOLDER_SECRET = "DSN=supplied"
"""Valid both as a password and as a complete ODBC connection string."""


class PackageValidator:
    """Validates the packages of `project` with `runtime`.

    Missing files, programs and servers are not errors, because they depend on the target host.
    """

    def __init__(self, project: SsisProject, runtime: Runtime) -> None:
        self.packages = PackageLoader(project, _add_placeholder_secrets)
        self._runtime = runtime

    async def find_blockers(self, translation: Translation) -> list[Blocker]:
        """Return the validation errors of `translation`, including those in delayed tasks."""
        raw_settings: RawSettings = copy_settings(translation.raw_settings)
        for name in sorted(translation.diagnostics.undeclared_variables):
            name = name.removeprefix("User::")
            declaration = self._parent_variables.get(name)
            if declaration:
                variable = _declare_unknown_value(declaration, raw_settings)
                raw_settings.setdefault("variables", {})[name] = variable
        blockers = await self._validate(replace(translation, raw_settings=raw_settings))
        if not blockers and _undelay_validation(raw_settings):
            blockers = await self._validate(replace(translation, raw_settings=raw_settings))
        return blockers

    @cached_property
    def _project(self) -> Project:
        return self.packages.build_project()

    @cached_property
    def _parent_variables(self) -> dict[str, RawSettings]:
        """The variables of every package that calls a child, which the child may inherit."""
        return {
            name: expand_declaration(declaration, "value")
            for parent in map(self.packages.get_translation, self.packages)
            if parent.diagnostics.children or parent.diagnostics.child_files
            for executable in iterate_executables(parent.raw_settings or {})
            for name, declaration in executable.get("variables", {}).items()
        }

    async def _validate(self, translation: Translation) -> list[Blocker]:
        try:
            other_packages = cast(dict[str, Package], self.packages)
            source = ChainMap({translation.name: self.packages.build(translation)}, other_packages)
            problems = await self._runtime.validate(
                self._project.copy_with(source=source), f"packages/{translation.name}", offline=True
            )
        except DefinitionError as error:
            problems = list(error.problems)
            package_file = Path(translation.file)
            files = dict.fromkeys(Path(problem.file or package_file) for problem in problems)
            children = [
                file.name
                for file in files
                if file != package_file and file.suffix == package_file.suffix
            ]
            if children:
                kind = "blocked child package"
                return [Blocker(kind, Problem(message=f"{kind}: {child}")) for child in children]
        except PacktrainError as error:
            problems = [Problem(message=str(error))]
        script_paths = {script.path for script in translation.diagnostics.scripts}
        blockers = []
        for problem in problems:
            if problem.severity == "error" and not problem.is_transient:
                kind = (
                    "fault in a stand-in"
                    if problem.path in script_paths
                    else "fault in the package"
                )
                blockers.append(Blocker(kind, problem))
        return blockers


def _add_placeholder_secrets(raw_settings: RawSettings) -> RawSettings:
    """Return `raw_settings` with a default for each required login parameter.

    Validation skips a connection whose secret is missing. All parameters get the same value, so
    that they cannot make two connections differ.
    """
    password_names = password_detection.find_password_names([raw_settings])
    logins = {}
    for string in password_detection.iterate_string_declarations(raw_settings):
        is_login = string.name.startswith("CM.") or string.is_password(password_names)
        if is_login and string.declaration.get("required"):
            logins[string.name] = {
                "type": "string",
                "sensitive": string.declaration["sensitive"],
                "default": _PLACEHOLDER_SECRET,
            }
    return raw_settings | {"parameters": raw_settings.get("parameters", {}) | logins}


def _undelay_validation(raw_settings: RawSettings) -> bool:
    """Remove `delay_validation` from `raw_settings`, and return whether there was any.

    If so, also make every value unknown, so that only value-independent errors are reported.
    """
    executables = list(iterate_executables(raw_settings))
    delayable = [*executables[1:], *raw_settings.get("connections", {}).values()]
    delay_flags = [settings.pop("delay_validation", False) for settings in delayable]
    if not any(delay_flags):
        return False
    for name, declaration in raw_settings.get("parameters", {}).items():
        declaration = expand_declaration(declaration, "default")
        is_secret = declaration.get("sensitive", False)
        unset = {"type": declaration["type"], "sensitive": is_secret, "required": "if_used"}
        raw_settings["parameters"][name] = unset
    for executable in executables:
        variables = executable.get("variables", {})
        for name, declaration in variables.items():
            declaration = expand_declaration(declaration, "value")
            if "expr" not in declaration:
                variables[name] = _declare_unknown_value(declaration, raw_settings)
    return True


def _declare_unknown_value(declaration: RawSettings, package: RawSettings) -> RawSettings:
    """Return `declaration` with an unknown value, and add `_UNKNOWN_PARAMETER` to `package`."""
    package.setdefault("parameters", {})[_UNKNOWN_PARAMETER] = {
        "type": "object",
        "required": "if_used",
    }
    return {
        "type": declaration["type"],
        "value": create_expression(f"@[$Package::{_UNKNOWN_PARAMETER}]"),
    }
