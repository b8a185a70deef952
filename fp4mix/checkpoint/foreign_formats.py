"""Other tools' formats, which `verify` and `eval` name and refuse. They are not damage."""

from __future__ import annotations

from fp4mix.checkpoint.quant_config import embedded_description
from fp4mix.checkpoint.source import CONFIG_NAME, PICKLE_SUFFIXES, read_json
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError

# What gives a format away where no quant_method names it: a key of the description, or a file.
_MARKS = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quantize_config.json": "GPTQ",
    "quant_config.json": "AWQ",
}


def refuse_foreign_format(store: FileStore) -> None:
    """Needs no shard, since another format's may not be readable."""
    if name := _foreign_format(store):
        raise InputError(
            f"{store.label} is in the format {name:.80}, which fp4mix does not read. Pass an export of "
            "fp4mix, a checkpoint that ModelOpt made, or a GGUF file."
        )


def _foreign_format(store: FileStore) -> str | None:
    try:
        config = read_json(store, CONFIG_NAME) if CONFIG_NAME in store.sizes else {}
    except InputError:
        return None  # Damage, which the caller reports when it reads the config.
    fields = embedded_description(config) or config.get("compression_config")
    fields = fields if isinstance(fields, dict) else {}
    method = str(fields.get("quant_method") or "")
    if "exporter" in fields or method.lower().startswith("modelopt"):
        return None
    if fields and config.get("quantization") == fields:
        return method or "MLX"
    named = [name for mark, name in _MARKS.items() if mark in fields or mark in store.sizes]
    if not any(name.endswith(".safetensors") for name in store.sizes):
        named += [f"of pickles ({name})" for name in store.sizes if name.endswith(PICKLE_SUFFIXES)]
    return method or next(iter(named), None)
