"""Reading and writing Parquet."""

lazy from packtrain_flow.files.parquet.reader import ParquetReader
lazy from packtrain_flow.files.parquet.writer import ParquetWriter

__all__ = ["ParquetReader", "ParquetWriter"]
