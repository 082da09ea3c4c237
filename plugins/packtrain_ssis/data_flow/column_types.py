"""Column types, which SSIS saves by name in a pipeline and by number in a connection manager."""

from packtrain.errors import ExpressionError
from packtrain.expressions import DataType, Family, Kind, types
from packtrain_ssis.errors import UnsupportedError
from packtrain_ssis.source.xml_document import Node

_TYPE_NAMES_BY_NUMBER = {
    2: "I2", 3: "I4", 4: "R4", 5: "R8", 6: "CY", 7: "DATE", 11: "BOOL", 14: "DECIMAL", 16: "I1",
    17: "UI1", 18: "UI2", 19: "UI4", 20: "I8", 21: "UI8", 64: "FILETIME", 72: "GUID", 128: "BYTES",
    129: "STR", 130: "WSTR", 131: "NUMERIC", 133: "DBDATE", 134: "DBTIME", 135: "DBTIMESTAMP",
    145: "DBTIME2", 146: "DBTIMESTAMPOFFSET", 301: "IMAGE", 302: "TEXT", 303: "NTEXT",
    304: "DBTIMESTAMP2",
}  # fmt: skip
_KINDS = {
    type_name: Kind[name]
    for number, name in _TYPE_NAMES_BY_NUMBER.items()
    for type_name in (str(number), name, f"DT_{name}")
}
_FACETS = ("dataType", "length", "precision", "scale", "codePage")
MANAGER_FACETS = ("DataType", "Length", "Precision", "Scale", "CodePage")


def read_type(node: Node, facets: tuple[str, ...] = _FACETS) -> DataType:
    """Return the type of the column `node`.

    `facets` names its attributes for the type, length, precision, scale and code page.
    """
    type_name = node.get(facets[0])
    length, precision, scale, code_page = map(node.get_integer, facets[1:])
    kind = _KINDS.get(type_name.upper().removeprefix("BYREF_"))
    if kind is None:
        raise UnsupportedError("unsupported column type", f"'{type_name[:80]}'", node.location)
    parameters = {
        Kind.WSTR: [length],
        Kind.BYTES: [length],
        Kind.STR: [length, code_page or 1252],
        Kind.TEXT: [code_page or 1252],
        Kind.NUMERIC: [precision, scale],
        **dict.fromkeys((Kind.DECIMAL, Kind.DBTIME2, Kind.DBTIMESTAMP2), (scale,)),
        Kind.DBTIMESTAMPOFFSET: [scale],
    }.get(kind, ())
    if kind in (Kind.WSTR, Kind.STR, Kind.BYTES, Kind.NUMERIC) and not (length or precision):
        return DataType(Kind.WSTR if kind is Kind.STR else kind)
    try:
        return types.create_ssis_type(kind, list(parameters))
    except ExpressionError as error:
        raise UnsupportedError("unsupported column type", str(error), node.location) from None


def format_type(data_type: DataType) -> str:
    """Return `data_type` as a step's settings write it. Text in a flow has no code page."""
    if data_type.family not in (Family.TEXT, Family.BYTES):
        return str(str(data_type))  # The inner call may return a `Kind`, which YAML cannot write.
    name = "string" if data_type.family is Family.TEXT else "bytes"
    return name if data_type.length is None else f"{name}({data_type.length})"


def has_special_text_format(data_type: DataType) -> bool:
    """Return whether `data_type` formats as text differently from its Arrow type in a flow."""
    return data_type.kind in (Kind.GUID, Kind.CY, Kind.DECIMAL, Kind.DBTIME) or (
        data_type.family in (Family.DATE, Family.TIME) and data_type.scale is not None
    )


def can_hold(target: DataType, source: DataType) -> bool:
    """Return whether a database parameter of type `target` accepts `source` without conversion."""
    if target.family is not source.family:
        return False
    if target.family is Family.NUMBER and not target.is_float:
        return not source.is_float and source.digits[1] <= target.digits[1]
    return target.kind is not Kind.DBDATE or source.kind is Kind.DBDATE
