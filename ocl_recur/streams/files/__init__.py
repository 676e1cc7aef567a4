"""Readers of CSV, workbook, Parquet, JSON Lines and ARFF files. All use the same rules to parse cells."""

from ocl_recur.streams.files.saved_schema import SavedSchema
from ocl_recur.streams.files.stream import FileStream
from ocl_recur.streams.files.table import Table, read_frame

__all__ = ["FileStream", "SavedSchema", "Table", "read_frame"]
