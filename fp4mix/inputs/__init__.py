"""Readers for what people write and what checkpoints hold. Each has stated limits and raises InputError."""

from fp4mix.inputs.arguments import Options, read_path
from fp4mix.inputs.json_text import MAX_JSON_BYTES, parse_json
from fp4mix.inputs.sizes import format_size, parse_size
from fp4mix.inputs.text import open_text, read_text
from fp4mix.inputs.validation import Count, DeviceName, FieldError, explain, fold_word, one_of, suggest
from fp4mix.inputs.yaml_document import Document, read_yaml

__all__ = [
    "MAX_JSON_BYTES",
    "Count",
    "DeviceName",
    "Document",
    "FieldError",
    "Options",
    "explain",
    "fold_word",
    "format_size",
    "one_of",
    "open_text",
    "parse_json",
    "parse_size",
    "read_path",
    "read_text",
    "read_yaml",
    "suggest",
]
