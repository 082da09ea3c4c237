"""The components of a pipeline, with their ports and columns, and how to identify their type."""

import re
from collections.abc import Mapping
from functools import cached_property

from packtrain.expressions import DataType
from packtrain_ssis.data_flow.column_types import read_type
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node
from packtrain_ssis.translation.context import TranslationContext
from packtrain_ssis.translation.output_values import Setting

NO_LINEAGE = ("", "0", "-1")

_PROPERTY_ATTRIBUTES = (
    *("id", "dataType", "description", "state", "isArray", "typeConverter", "UITypeEditor"),
    *("containsID", "expressionType", "encryptionRequired"),
)
_COMMON_ATTRIBUTES = (
    *("id", "refId", "description", "errorOrTruncationOperation"),
    *("errorRowDisposition", "truncationRowDisposition"),
)
_COLUMN_ATTRIBUTES = (
    *("dataType", "length", "precision", "scale", "codePage", "mappedColumnId", "usageType"),
    *("sortKeyPosition", "comparisonFlags", "specialFlags", "cachedName", "cachedDataType"),
    *("cachedLength", "cachedPrecision", "cachedScale", "cachedCodepage"),
    *("cachedSortKeyPosition", "cachedComparisonFlags"),
)
_PORT_ATTRIBUTES = (
    *("hasSideEffects", "dangling", "deleteOutputOnPathDetached", "isSorted", "exclusionGroup"),
)
_COMPONENT_ATTRIBUTES = (
    *("componentClassID", "contactInfo", "version", "pipelineVersion", "usesDispositions"),
    *("validateExternalMetadata", "localeId", "isDefaultLocale"),
)
_DISPOSITIONS = {
    "NotUsed": "fail",
    "FailComponent": "fail",
    "RedirectRow": "redirect",
    "IgnoreFailure": "ignore",
}


_MANAGED_HOST = "ManagedComponentHost"
_CLASS_IDS = {
    "5B201335-B360-485C-BB93-75C34E09B3D3": "Aggregate",
    "7F88F654-4E20-4D14-84F4-AF9C925D3087": "ConditionalSplit",
    "62B1106C-7DB8-4EC8-ADD6-4C664DFFC54A": "DataConvert",
    "49928E82-9C4E-49F0-AABE-3812B82707EC": "DerivedColumn",
    "1F5D5712-2FBA-4CB9-A95A-86C1F336E1DA": "ExcelDestination",
    "8C084929-27D1-479F-9641-ABB7CDADF1AC": "ExcelSource",
    "8DA75FED-1B7C-407D-B2AD-2B24209CCCA4": "FlatFileDestination",
    "D23FD76B-F51D-420F-BBCB-19CBF6AC1AB4": "FlatFileSource",
    "671046B0-AA63-4C9F-90E4-C06E0B710CE3": "Lookup",
    "874F7595-FB5F-40FF-96AF-FBFF8250E3EF": _MANAGED_HOST,
    "36E0E750-2510-4776-AA6E-17EAE84FD63E": "Merge",
    "14D43A4F-D7BD-489D-829E-6DE35750CFE4": "MergeJoin",
    "EC139FBC-694E-490B-8EA7-35690FB0F445": "Multicast",
    "93FFEC66-CBC8-4C7F-9C6A-CB1C17A7567D": "OLEDBCommand",
    "4ADA7EAA-136C-4215-8098-D7A7C27FC0D1": "OLEDBDestination",
    "165A526D-D5DE-47FF-96A6-F8274C19826B": "OLEDBSource",
    "C457FD7E-CE98-4C4B-AEFE-F3AE0044F181": "RecordsetDestination",
    "25BBB0C5-369B-4303-B3DF-D0DC741DEE58": "SCD",
    "5B1A3FF5-D366-4D75-AD1F-F19A36FCBEDB": "Sort",
    "F452EAF3-5EF0-43F1-8067-09DDF0BC6316": "SQLServerDestination",
    "074B8736-CD73-40A5-822E-888215AF57DA": "SSISODBCDst",
    "A77F5655-A006-443A-9B7E-90B6BD55CB84": "SSISODBCSrc",
    "B594E9A8-4351-4939-891C-CFE1AB93E925": "UnionAll",
}
_KIND_ALIASES = {
    "audit": "Lineage",
    "cachetransform": "Cache",
    "copycolumn": "CopyMap",
    "dataconversion": "DataConvert",
    "datareadersourceadapter": "ADONETSource",
    "odbcdestination": "SSISODBCDst",
    "odbcsource": "SSISODBCSrc",
    "slowlychangingdimension": "SCD",
}
_KINDS_BY_PROPERTY = {
    "CacheColumnName": "Cache",
    "copyColumnId": "CopyMap",
    "DestinationColumn": "UnPivot",
    "LineageItemSelected": "Lineage",
    "MapFlags": "CharacterMap",
    "PivotUsage": "Pivot",
    "VariableName": "RowCount",
}
"""Identifies a component whose class id is not listed. Its title may be in any language."""
_MICROSOFT_TYPE_NAME = re.compile(
    r"(?:Microsoft|DTS|DTSAdapter|DTSTransform|Attunity)\.(?:[\w.]+\.)?([A-Za-z]\w*)(?:\.\d+)?"
)


def parse_lineage_id(text: str) -> str:
    """Return the lineage id in `text`, which has the form `#{path}`, `#12` or `12`."""
    return re.sub(r"(?s)^#(?:\{(.*)\})?", r"\1", text.strip())


class PipelineElement:
    """A component, port or column: a `node` with a name, properties and optional dispositions.

    `ignored_attributes` cannot affect a result. Property names are case-insensitive.
    """

    def __init__(self, node: Node, *ignored_attributes: str) -> None:
        self.node = node
        self.name = node.get("name") or node.get("cachedName")
        self.ids = [node.get(key) for key in ("refId", "id") if node.get(key)]
        node.ignore(*_COMMON_ATTRIBUTES, *ignored_attributes)
        self._properties = {
            child.attributes.get("name", "").casefold(): child
            for collection in node.get_children("properties")
            for child in collection.nodes
        }

    def get_text(self, name: str, default: str = "") -> str:
        """Return the property `name`, or `default` if it is absent."""
        node = self._properties.get(name.casefold())
        if node is None:
            return default
        node.mark_read().ignore("name", *_PROPERTY_ATTRIBUTES)
        return node.text

    def get_flag(self, name: str, default: bool = False) -> bool:
        """Return the property `name` as a Boolean, or `default` if it is empty."""
        text = self.get_text(name).strip()
        return self.node.parse_flag(name, text) if text else default

    def get_integer(self, name: str, default: int = 0) -> int:
        """Return the property `name` as an integer, or `default` if it is empty."""
        text = self.get_text(name).strip()
        return self.node.parse_integer(name, text) if text else default

    def get_choice[T](self, name: str, choices: Mapping[int, T], default: int = 0) -> T:
        """Return the entry of `choices` for the property `name`. `default` is the default key."""
        number = self.get_integer(name, default)
        if number not in choices:
            raise UnsupportedError(f"unsupported value of {name}", str(number), self.node.location)
        return choices[number]

    def ignore(self, *names: str) -> None:
        """Ignore the properties `names`, which cannot affect a result."""
        for name in names:
            if node := self._properties.get(name.casefold()):
                node.ignore_all()

    @property
    def on_error(self) -> str:
        """The error disposition: `fail`, `redirect` or `ignore`."""
        return self.node.get_choice("errorRowDisposition", _DISPOSITIONS, "fail")

    @property
    def on_truncation(self) -> str:
        """The truncation disposition: `fail`, `redirect` or `cut`."""
        disposition = self.node.get_choice("truncationRowDisposition", _DISPOSITIONS, "fail")
        return "cut" if disposition == "ignore" else disposition


class Column(PipelineElement):
    """An input, output or external column. `lineage` identifies it throughout the pipeline."""

    def __init__(self, node: Node) -> None:
        super().__init__(node, *_COLUMN_ATTRIBUTES)
        self.lineage = node.get("lineageId") or next(iter(self.ids), "")
        self.external_id = node.get("externalMetadataColumnId")

    @cached_property
    def type(self) -> DataType:
        """The data type. Raises `UnsupportedError` if packtrain does not support it."""
        return read_type(self.node)

    @property
    def is_changed(self) -> bool:
        """Whether the component replaces the value of this input column."""
        return self.node.get("usageType") == "readWrite"


class Port(PipelineElement):
    """An input or an output of a component.

    For an input, `source` is the connected output. For an output, `consumer` is the connected
    component.
    """

    def __init__(self, node: Node) -> None:
        super().__init__(node, *_PORT_ATTRIBUTES)
        self.is_error = node.get_flag("isErrorOut")
        self.is_synchronous = node.get("synchronousInputId") not in ("", "0")
        self.columns = list(
            map(Column, node.get_children(f"{node.tag}Columns", f"{node.tag}Column"))
        )
        self.externals: list[Column] = []
        """The columns of the table or file, as saved in the package."""
        for collection in node.get_children("externalMetadataColumns"):
            collection.ignore("isUsed")
            self.externals += map(Column, collection.get_children("externalMetadataColumn"))
        self._externals_by_id = {key: column for column in self.externals for key in column.ids}
        self.source: Port | None = None
        self.consumer: Component | None = None

    def find_external(self, column: Column) -> Column | None:
        """Return the external column that `column` is mapped to, or None."""
        if column.external_id in NO_LINEAGE:
            return None
        if column.external_id not in self._externals_by_id:
            raise column.node.create_error(
                f"'{column.name}' is mapped to a column that is not saved"
            )
        return self._externals_by_id[column.external_id]

    def get_column_mappings(self) -> list[tuple[Column, Column]]:
        """Return `(external column, column)` for each column that is mapped."""
        pairs = [(self.find_external(column), column) for column in self.columns]
        return [(external, column) for external, column in pairs if external]


class Component(PipelineElement):
    """The component `node` of the Data Flow `task`. `connections` are its manager references."""

    def __init__(self, node: Node, task: Node, context: TranslationContext) -> None:
        super().__init__(node, *_COMPONENT_ATTRIBUTES)
        self.context = context.enter_child(self.name)
        self._task = task
        self.inputs = list(map(Port, node.get_children("inputs", "input")))
        self.outputs = list(map(Port, node.get_children("outputs", "output")))
        self.regular_outputs = [port for port in self.outputs if not port.is_error]
        self.error_output = next((port for port in self.outputs if port.is_error), None)
        self.connections: list[str] = []
        for connection in node.get_children("connections", "connection"):
            connection.ignore_all()
            references = [
                connection.get("connectionManagerID"),
                connection.get("connectionManagerRefId"),
            ]
            resolvable = [
                key for key in references if key.removesuffix(":external") in context.managers
            ]
            candidates = [*resolvable, *filter(None, references)]
            if candidates:
                self.connections.append(candidates[0])

    @property
    def input(self) -> Port:
        """The first input, which must exist."""
        if not self.inputs:
            raise self.node.create_error("the component has no input")
        return self.inputs[0]

    @property
    def output(self) -> Port:
        """The first output other than the error output, which must exist."""
        if not self.regular_outputs:
            raise self.node.create_error("the component has no output")
        return self.regular_outputs[0]

    @property
    def connection(self) -> str:
        """The reference to the first connection manager, or an empty string."""
        return next(iter(self.connections), "")

    @property
    def explicit_locale(self) -> int:
        """The locale id that is set on the component, or 0 if it inherits one."""
        return max(self.node.get_integer("localeId"), 0)

    @property
    def locale(self) -> int:
        """The effective locale id: the component's, or else that of its task."""
        return self.explicit_locale or self.context.locale

    def get_setting(self, name: str) -> Setting:
        """Return the property `name`, or the task's property expression that sets it."""
        return self.context.get_setting(self._task, f"[{self.name}].[{name}]", self.get_text(name))

    def ignore(self, *names: str) -> None:
        """Ignore the properties `names`, and the task's expressions and overrides for them."""
        super().ignore(*names)
        self._ignore_settings(*(f"[{self.name}].[{name}]" for name in names))

    def ignore_all(self) -> None:
        """Ignore the component, and the task's expressions and overrides for it."""
        self.node.ignore_all()
        self._ignore_settings(f"[{self.name}].")

    def _ignore_settings(self, *prefixes: str) -> None:
        for node in self._task.nodes:
            if node.attributes.get("Name", "").startswith(prefixes):
                node.ignore_all()


def get_component_kind(component: Component) -> str:
    """Return the type of `component`, which each release of SSIS saves differently.

    For a Microsoft component, that is the last word of its name in package format 8.
    """
    type_name = component.get_text("UserComponentTypeName").partition(",")[0].strip()
    type_name = type_name or component.node.get("componentClassID")
    if match := _MICROSOFT_TYPE_NAME.fullmatch(type_name):
        name = match[1]
    else:
        name = _CLASS_IDS.get(type_name.strip("{}").upper()) or _infer_kind(component, type_name)
    return _KIND_ALIASES.get(name.casefold(), name)


def _infer_kind(component: Component, type_name: str) -> str:
    """Infer the type of a Microsoft `component` whose `type_name` is an unlisted class id."""
    title, _, vendor = component.node.get("contactInfo").partition(";")
    if not type_name.startswith("{") or "Microsoft" not in vendor:
        return type_name
    names = {
        node.attributes.get("name") for node in component.node.walk() if node.tag == "property"
    }
    if component.outputs:
        for property_name, kind in _KINDS_BY_PROPERTY.items():
            if property_name in names:
                return kind
    return title.replace(" ", "")
