"""Records from Parquet and Arrow files, as they were before Arrow gave them a schema."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from typing import Any

import pyarrow
from pyarrow import parquet

from fp4mix.calibration.data.rows import Records

_BATCH_ROWS = 64


def arrow_records(raw: io.BufferedReader, name: str, kind: str) -> Records:
    records = (
        {field.name: _restore(row[field.name], field.type) for field in batch.schema}
        for batch in _batches(raw, kind)
        for start in range(0, len(batch), _BATCH_ROWS)
        for row in batch.slice(start, _BATCH_ROWS).to_pylist()
    )
    for number, record in enumerate(records, 1):
        yield f"{name}, row {number}", record


def _batches(raw: io.BufferedReader, kind: str) -> Iterator[pyarrow.RecordBatch]:
    if kind == "Parquet":
        file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
        yield from file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False)
    elif raw.peek(6).startswith(b"ARROW1"):
        file = pyarrow.ipc.open_file(raw)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(raw)


def _restore(value: Any, kind: pyarrow.DataType) -> Any:
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        # A struct has the keys of every row, as nulls, which a template would write out.
        return {key: _restore(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if (
        isinstance(value, list)
        and hasattr(kind, "value_type")
        and not pyarrow.types.is_integer(kind.value_type)
    ):
        return [_restore(item, kind.value_type) for item in value]
    return value
