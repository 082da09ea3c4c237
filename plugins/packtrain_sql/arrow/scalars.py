"""Arrow scalars and arrays built directly from the bytes of Python values.

`pa.scalar` and `pa.array` import pandas if it is installed, which takes longer than a small flow.
So does a compute function that is passed a Python value.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc


def make_null_scalar(data_type: pa.DataType) -> pa.Scalar:
    """Return a null scalar of `data_type`."""
    return pa.nulls(1, data_type)[0]


def to_int_scalar(value: int) -> pa.Scalar:
    """Return `value` as an int64 scalar."""
    return _build_scalar(pa.int64(), array("q", [value]))


def to_float_scalar(value: float) -> pa.Scalar:
    """Return `value` as a float64 scalar."""
    return _build_scalar(pa.float64(), array("d", [value]))


def to_bool_scalar(value: bool) -> pa.Scalar:
    """Return `value` as a Boolean scalar."""
    return _build_scalar(pa.bool_(), bytes([value]))


def to_binary_scalar(value: bytes) -> pa.Scalar:
    """Return `value` as a binary scalar."""
    return _build_scalar(pa.binary(), array("i", [0, len(value)]), value)


def to_string_scalar(value: str) -> pa.Scalar:
    """Return `value` as a string scalar."""
    data = value.encode()
    return _build_scalar(pa.string(), array("i", [0, len(data)]), data)


def to_arrow_array(values: Sequence[Any], data_type: pa.DataType | None = None) -> pa.Array:
    """Return `pa.array(values, data_type)`, avoiding that call if all are int, float or str."""
    value_types = set(map(type, values))
    if value_types == {int} and data_type in (None, pa.int64()):
        return _build_array(pa.int64(), len(values), array("q", values))
    if value_types == {float} and data_type in (None, pa.float64()):
        return _build_array(pa.float64(), len(values), array("d", values))
    if value_types == {str} and data_type in (None, pa.string()):
        strings = pc.split_pattern(to_string_scalar("\0".join(values)), "\0").values
        if len(strings) == len(values):  # no value contains NUL
            return strings
    return pa.array(values, data_type)


def _build_scalar(data_type: pa.DataType, *buffers: Any) -> pa.Scalar:
    return _build_array(data_type, 1, *buffers)[0]


def _build_array(data_type: pa.DataType, length: int, *buffers: Any) -> pa.Array:
    return pa.Array.from_buffers(data_type, length, [None, *map(pa.py_buffer, buffers)])
