"""Reading and writing files as Arrow batches.

All calls block. Errors are raised as `TaskError`, or `NotFoundError` for a missing file.

    reader = open_reader(path, settings)          # reads a sample, and leaves no file open
    with closing(reader.read_chunks()) as chunks:      # each iteration is short
        for chunk in chunks: ...

    writer = prepare_writer(target, schema, settings, append=False)    # only validates
    staged = await ctx.stage_file(target, append=False, header=writer.header_size)
    with closing(writer):
        writer.open(staged)
        writer.write(batch)
        writer.finish()
"""

from packtrain_flow.conversion.arrow_types import to_arrow_type, to_data_type
from packtrain_flow.conversion.from_text import ConversionResult, convert_text
from packtrain_flow.conversion.notation import Notation
from packtrain_flow.files.handling import (
    Disposition,
    DispositionOverrides,
    ErrorPolicy,
    OnTruncation,
)
from packtrain_flow.files.reader import Chunk, Reader, Rejects
from packtrain_flow.files.registry import open_reader, prepare_writer
from packtrain_flow.files.settings import Column, ReadFile, WriteFile
from packtrain_flow.files.writer import UnwritableError, Writer

__all__ = [
    "Chunk",
    "Column",
    "ConversionResult",
    "Disposition",
    "DispositionOverrides",
    "ErrorPolicy",
    "Notation",
    "OnTruncation",
    "ReadFile",
    "Reader",
    "Rejects",
    "UnwritableError",
    "WriteFile",
    "Writer",
    "convert_text",
    "open_reader",
    "prepare_writer",
    "to_arrow_type",
    "to_data_type",
]
