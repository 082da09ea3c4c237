"""The context that a reader uses to resolve variables and connections and to report errors."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from packtrain.errors import ExpressionError, Problem, find_closest_name, format_unknown_name
from packtrain.expressions import Expr, Reference, Variable
from packtrain_ssis.errors import Blocker, UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.diagnostics import ConnectionManager, Diagnostics, ScriptReference
from packtrain_ssis.translation.output_values import (
    Expression,
    RawSettings,
    Setting,
    create_expression,
    expand_declaration,
)

# In SSIS these are DT_DATE, which a cast to text formats in the US style.
_START_TIME_CAST = re.compile(r"(?i)(\(\s*DT_W?STR[\s,\d]*\)\s*)(@\[System::\w*StartTime\])")
_LITERAL = re.compile(r'(?i)(true|false|-?\d+)|"([^"\\]*)"')
_MAX_UNREAD_ERRORS = 100
REPLACEMENTS_FILE = "scripts.yaml"
DATABASE_KINDS = ("OLEDB", "ADO.NET", "ODBC", "ADO")


def filter_variables(references: Iterable[Reference]) -> list[Variable]:
    """Return the `references` that are variables, not columns."""
    return [reference for reference in references if isinstance(reference, Variable)]


def _parse_expression(text: str, node: Node) -> Expr:
    try:
        return Expr(text)
    except ExpressionError as error:
        raise UnsupportedError("fault in an expression", str(error), node.location) from None


@dataclass(frozen=True)
class TranslationContext:
    """What is in scope for the package, task or component at `path`.

    The context is immutable, but all contexts of a package share the mutable `diagnostics`.
    `replacements` maps the path of a script to a `module:function`. A variable `reference` is a
    name, a `Namespace::name` or an id.
    """

    path: str
    diagnostics: Diagnostics
    managers: Mapping[str, ConnectionManager]
    """The connection managers, by name, id and refId."""
    replacements: Mapping[str, str]
    locale: int = 1033
    variables: Mapping[str, str] = field(default_factory=dict)
    """The `Namespace::name` of each variable and parameter in scope, by upper-case id."""
    declared: Mapping[str, RawSettings] = field(default_factory=dict)
    """Their declarations, by `Namespace::name`."""
    packages: Mapping[str, str] = field(default_factory=dict)
    """The names of the project's packages, by case-folded name."""
    has_predecessor: bool = False
    """Whether another task may run before the task at `path`."""
    can_keep_disabled: Callable[[RawSettings], bool] | None = None
    """Set by `ssis convert`. Returns whether a disabled task is valid and can be retained."""
    referenced_words: Container[str] = ()
    """Every word in the package's expressions, and in its settings that name variables."""
    watches_variables: bool = False
    """Whether any variable raises an event when its value changes."""
    has_log_providers: bool = False

    def with_parameters(
        self, owner: str, parameters: Iterable[tuple[str, str, Any]]
    ) -> TranslationContext:
        """Return a copy with `parameters` in the namespace `owner`.

        Each parameter is `(id, name, declaration)`.
        """
        variables = dict(self.variables)
        declared = dict(self.declared)
        for parameter_id, name, declaration in parameters:
            variables[parameter_id.upper() or name] = f"{owner}::{name}"
            declared[f"{owner}::{name}"] = expand_declaration(declaration, "default")
        return replace(self, variables=variables, declared=declared)

    def enter_child(self, name: str) -> TranslationContext:
        """Return the context for the child `name`."""
        return replace(self, path=f"{self.path}/{name}")

    @contextmanager
    def collect_blockers(self, node: Node) -> Iterator[None]:
        """Suppress an `UnsupportedError` from the block, and record it as a blocker.

        If the block succeeds, record each part of `node` that it did not read as a blocker instead.
        """
        try:
            yield
        except UnsupportedError as error:
            node.ignore_all()
            self.add_blocker(error, node)
        for unread_error in islice(node.report_unread(), _MAX_UNREAD_ERRORS):
            self.add_blocker(unread_error, node)

    def add_blocker(self, error: UnsupportedError, node: Node) -> None:
        """Record `error` as a blocker. Its location defaults to that of `node`."""
        self.diagnostics.blockers.append(Blocker.from_error(error, self.path, node.location))

    def warn(self, message: str, node: Node) -> None:
        """Record the warning `message` at the location of `node`."""
        file, line = node.location
        warning = Problem(message=message, path=self.path, file=file, line=line, severity="warning")
        self.diagnostics.warnings.append(warning)

    def get_setting(self, owner: Node, name: str, saved_value: Setting = "") -> Setting:
        """Return the property `name` of the task or connection manager `owner`.

        A property expression has precedence over an override, and an override over `saved_value`. A
        component's property belongs to its Data Flow task, as `[Component].[Property]`.
        """
        override = owner.find_named("PropertyValue", name)
        expression = owner.find_named("PropertyExpression", name)
        if expression and expression.text.strip():
            return create_expression(self.translate_expression(expression.text, expression))
        return override.text if override else saved_value

    def get_constant(self, owner: Node, name: str, saved_value: str = "") -> str:
        """Like `get_setting`, but reject a property expression that is not a literal.

        Use it for a property that determines the structure of the package.
        """
        value = self.get_setting(owner, name, saved_value)
        if isinstance(value, str):
            return value
        literal = _LITERAL.fullmatch(value["expr"])
        if not literal:
            raise UnsupportedError(f"unsupported expression on {name}", "", owner.location)
        return literal[1] or literal[2] or ""

    def get_flag(
        self, owner: Node, name: str, data: Node | None = None, default: bool = False
    ) -> bool:
        """Return the constant Boolean property `name`, an attribute of `data` or of `owner`."""
        saved = (data or owner).get(name) or str(default)
        return owner.parse_flag(name, self.get_constant(owner, name, saved))

    def get_choice[T](self, owner: Node, name: str, choices: Mapping[str, T], default: str) -> T:
        """Return the entry of `choices` for the constant property `name` of `owner`."""
        text = self.get_constant(owner, name, owner.get(name, default))
        return owner.parse_choice(name, text, choices)

    def translate_expression(self, text: str, node: Node) -> str:
        """Return the expression `text` of `node` in packtrain's form, and record its variables."""
        source_text = text
        for name, namespace in filter_variables(_parse_expression(text, node).references):
            if namespace in ("System", None):
                self.diagnostics.system_variables.add(name)
            if namespace is None:
                text = self._qualify_name(text, name)
            elif namespace != "System":
                self.resolve_variable(f"{namespace}::{name}")
        if text != source_text:
            _parse_expression(text, node)  # An inserted namespace can be syntactically invalid.
        return _START_TIME_CAST.sub(r"\1(DT_DATE)\2", text).strip()

    def _qualify_name(self, text: str, name: str) -> str:
        """Qualify `name` in `text`, because SSIS also resolves it in namespaces other than User."""
        full_name = self._resolve_name(name)
        if full_name.startswith(("User::", "$")):
            return text
        string_or_reference = rf'("(?:[^"\\]|\\.)*")|@(?:\[{re.escape(name)}\]|{re.escape(name)}\b)'
        return re.sub(string_or_reference, lambda match: match[1] or f"@[{full_name}]", text)

    def _resolve_name(self, reference: str) -> str:
        """Return the `Namespace::name` for `reference`, and record its use in `diagnostics`."""
        name = self.variables.get(reference.strip().upper(), reference.strip())
        if "::" not in name:
            candidates = (
                candidate for candidate in self.declared if candidate.endswith(f"::{name}")
            )
            user_name = f"User::{name}"
            name = user_name if user_name in self.declared else next(candidates, user_name)
        if name not in self.declared:
            self.diagnostics.undeclared_variables.add(name)
        elif name.startswith("$Project::"):
            self.diagnostics.project_parameters.add(name.partition("::")[2])
        return name

    def get_declaration(self, reference: str) -> RawSettings:
        """Return the declaration of `reference`, which is empty if it is undeclared."""
        return self.declared.get(self._resolve_name(reference), {})

    def is_assignable(self, reference: str, node: Node) -> bool:
        """Return whether an assignment to `reference` at `node` has an effect, and record it.

        SSIS ignores an assignment to a variable with an expression. A read-only variable raises.
        """
        if self.get_declaration(reference).get("is_read_only"):
            raise node.create_error(f"{reference} is read-only, so it cannot be set")
        if "expr" in self.get_declaration(reference):
            self.warn(f"{reference} has an expression, so setting it does nothing", node)
            return False
        self.diagnostics.assigned_variables.add(self._resolve_name(reference))
        return True

    def may_change(self, setting: Setting) -> bool:
        """Return whether `setting` reads a variable that the tasks translated so far can assign."""
        if isinstance(setting, str):
            return False
        pending = [setting["expr"]]
        read_names: set[str] = set()
        while pending:
            for name, namespace in filter_variables(Expr(pending.pop()).references):
                full_name = self._resolve_name(f"{namespace}::{name}" if namespace else name)
                if full_name in read_names:
                    continue
                read_names.add(full_name)
                declaration = self.get_declaration(full_name)
                if "expr" in declaration:
                    pending.append(declaration["expr"])
        if self.diagnostics.scripts and any(name.startswith("User::") for name in read_names):
            return True
        return bool(
            read_names
            & (self.diagnostics.assigned_variables | self.diagnostics.undeclared_variables)
        )

    def resolve_variable(self, reference: str) -> str:
        """Return the name that raw settings use for the variable `reference`."""
        return self._resolve_name(reference).removeprefix("User::")

    def reference_variable(self, reference: str, node: Node) -> Expression:
        """Return an expression setting that reads the variable or parameter `reference`."""
        name = self.variables.get(reference.strip().upper(), reference.strip())
        if not name:
            raise node.create_error("the variable name is empty")
        return create_expression(self.translate_expression(f"@[{name}]", node))

    def get_manager(self, reference: str, *kinds: str) -> ConnectionManager:
        """Return the manager whose name, id or refId is `reference`, and record it as used.

        Raise `UnsupportedError` if it does not exist or its kind is not in `kinds`.
        """
        key = reference.removesuffix(":external").removesuffix(":invalid")
        manager = self.managers.get(key) or self.managers.get(key.upper())
        if not manager:
            names = [candidate.name for candidate in self.managers.values()]
            message = (
                format_unknown_name("connection manager", key, names)
                if key
                else "the connection manager reference is empty"
            )
            raise UnsupportedError("missing connection manager", message)
        if manager.kind not in kinds:
            raise UnsupportedError(f"unsupported connection type {manager.kind}", manager.name)
        self.diagnostics.managers[manager.name] = manager
        return manager

    def get_database_connection(self, reference: str) -> str:
        """Return the connection name for the database connection manager `reference`."""
        return self.get_manager(reference, *DATABASE_KINDS).name

    def get_connection_string(self, manager: ConnectionManager) -> Setting:
        """Return the connection string of `manager`. For a file manager, that is the path."""
        return self.get_setting(
            manager.node, "ConnectionString", manager.data.get("ConnectionString")
        )

    def get_script_replacement(self, notes: str, *, is_component: bool = False) -> str:
        """Return the `module:function` that replaces the script at `path`, and record the script.

        `notes` and `is_component` determine the stub that `ssis convert` generates.
        """
        self.diagnostics.scripts.append(ScriptReference(self.path, is_component, notes))
        if self.path not in self.replacements:
            hint = f"name a Python stand-in for '{self.path}' in {REPLACEMENTS_FILE}"
            depth = self.path.count("/")
            candidates = [path for path in self.replacements if path.count("/") == depth]
            suggestion = find_closest_name(self.path, candidates)
            if suggestion:
                hint += f", which has '{suggestion}'"
            raise UnsupportedError("script", f"C# and VB cannot run; {hint}")
        return self.replacements[self.path]
