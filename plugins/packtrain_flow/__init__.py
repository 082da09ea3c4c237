"""The data flow: steps that pass Arrow batches to one another."""

lazy from packtrain_flow.files.excel.appender import append_to_workbook

__all__ = ["append_to_workbook"]
