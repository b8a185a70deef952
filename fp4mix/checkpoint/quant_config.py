"""A checkpoint's description of its formats: ModelOpt's is read as vLLM 0.35 does, and others are named."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from fp4mix.checkpoint.source import CONFIG_NAME, PICKLE_SUFFIXES, Checkpoint, read_json
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError

HF_QUANT_CONFIG_NAME = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"

_REMEDY = "Restore the file, or export again."
_RENAMES = (
    (re.compile(r"^((?:language_model\.)?)backbone\b"), r"\1model"),
    (re.compile(r"^model\.language_model\."), "language_model.model."),
    (re.compile(r"^layers\."), "model.layers."),
)


def served_name(name: str) -> str:
    """vLLM renames the keys of a config as it renames the weights."""
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


@dataclass(frozen=True)
class QuantConfig:
    file: str
    # In capitals, as all algorithms here. MIXED gives each module its own, in `layers`.
    algorithm: str
    layers: Mapping[str, str]
    excluded: tuple[str, ...]
    # Every block length that it states for NVFP4.
    group_sizes: frozenset[int]
    # The type that vLLM gives the KV cache when no flag says. None: the model's own.
    kv_cache: str | None
    # Whether vLLM takes the checkpoint's key and value scales.
    loads_kv_scales: bool
    # Whether it says anything about the KV cache, spelt rightly or not.
    mentions_kv_cache: bool
    made_by_fp4mix: bool

    def algorithm_of(self, module: str, shards: Sequence[str] = ()) -> str | None:
        """What vLLM runs a module with, which it may join from `shards`. None: unquantized.

        Raises ValueError where vLLM would.
        """
        module, shards = served_name(module), [served_name(shard) for shard in shards]
        if self._is_excluded(module, shards):
            return None
        if self.algorithm != MIXED:
            return self.algorithm
        for name in (module, *(["lm_head"] if module.endswith(".lm_head") else [])):
            if name in self.layers:
                return self.layers[name]
        if listed := {self.layers[shard] for shard in shards if shard in self.layers}:
            if len(listed) > 1:
                raise ValueError(f"its parts are listed as {' and '.join(sorted(listed))}")
            return listed.pop()
        # Routed experts without a key of their own take a neighbour's.
        parent = module.removesuffix(".experts")
        return self._first_below.get(module) or self._first_below.get(parent)

    @cached_property
    def _first_below(self) -> dict[str, str]:
        firsts: dict[str, str] = {}
        for name, algorithm in self.layers.items():
            while (name := name.rpartition(".")[0]) and name not in firsts:
                firsts[name] = algorithm
        return firsts

    def _is_excluded(self, module: str, shards: Sequence[str]) -> bool:
        if shards and module not in self.excluded:
            named = [shard in self.excluded for shard in shards]
            if any(named) and not all(named):
                raise ValueError("only some of its parts are excluded")
            if all(named):
                return True
        elif "experts" in module and any(module in name for name in self.excluded):
            return True
        return any(name in module or fnmatchcase(module, name) for name in self.excluded)


def embedded_description(config: Mapping[str, Any]) -> Any:
    """The `quantization_config`, wherever vLLM finds it. None if there is none."""
    holders = (config, config.get("text_config"), config.get("llm_config"))
    found = (holder.get("quantization_config") for holder in holders if isinstance(holder, Mapping))
    return next((fields for fields in found if fields is not None), None)


def read_quant_configs(checkpoint: Checkpoint) -> tuple[QuantConfig | None, QuantConfig | None]:
    """Those in config.json and in hf_quant_config.json."""
    store, fields = checkpoint.store, embedded_description(checkpoint.config)
    embedded = None if fields is None else _parse(fields, CONFIG_NAME, store.label, must_name_format=True)
    if HF_QUANT_CONFIG_NAME not in store.sizes:
        return embedded, None
    fields = read_json(store, HF_QUANT_CONFIG_NAME)
    return embedded, _parse(fields, HF_QUANT_CONFIG_NAME, store.label, must_name_format=embedded is None)


def config_in_force(embedded: QuantConfig | None, separate: QuantConfig | None, label: str) -> QuantConfig:
    """config.json wins, unless it leaves the list of layers to the other file."""
    config = embedded or separate
    if config is None:
        raise InputError(
            f"{label} has neither a quantization_config in {CONFIG_NAME} nor {HF_QUANT_CONFIG_NAME}, so "
            "vLLM takes it as unquantized. Pass a quantized checkpoint, with both files."
        )
    if embedded and separate and embedded.algorithm == MIXED and not embedded.layers:
        config = replace(separate, kv_cache=embedded.kv_cache)
    if config.algorithm == MIXED and not config.layers:
        raise InputError(f"{config.file} in {label} lists no quantized_layers, which vLLM refuses. {_REMEDY}")
    return config


def _parse(fields: Any, file: str, label: str, must_name_format: bool) -> QuantConfig:
    def checked(value: Any, kind: type, key: str) -> Any:
        if not isinstance(value, kind):
            raise InputError(f"{file} in {label} is damaged: {key} is {value!r:.80}. {_REMEDY}")
        return value

    def maker(key: str) -> object:
        return fields[key].get("name") if isinstance(fields.get(key), dict) else None

    nested = "quantization" in checked(fields, dict, "quantization_config")
    method = str(fields.get("quant_method", "modelopt" if nested and maker("producer") == "modelopt" else ""))
    if must_name_format and not method.lower().startswith("modelopt"):
        key = "producer.name" if nested else "quant_method"
        raise InputError(
            f"{key} in {file} of {label} is not `modelopt`, so vLLM does not read it as a checkpoint in "
            f"ModelOpt's format, the only one that fp4mix checks. {_REMEDY}"
        )
    own = checked(fields["quantization"], dict, "quantization") if nested else fields
    algorithm = checked(own.get("quant_algo"), str, "quant_algo").upper()
    layers, sizes = {}, [own.get("group_size")] if "NVFP4" in algorithm or algorithm == MIXED else []
    for name, entry in checked(own.get("quantized_layers") or {}, dict, "quantized_layers").items():
        stated = checked(checked(entry, dict, name).get("quant_algo"), str, f"the quant_algo of {name}")
        layers[served_name(name)] = stated.upper()
        if "NVFP4" in stated.upper():
            sizes.append(entry.get("group_size"))
    key = "exclude_modules" if nested or "ignore" not in own else "ignore"
    patterns = [checked(name, str, f"an entry of {key}") for name in checked(own.get(key, []), list, key)]
    scheme, named = own.get("kv_cache_scheme"), own.get("kv_cache_quant_algo")
    return QuantConfig(
        file,
        algorithm,
        layers,
        tuple(served_name(name) for pattern in patterns for name in _without_last_star(pattern)),
        frozenset(checked(size, int, "group_size") for size in sizes if size is not None),
        kv_cache=_cache_type(scheme or named),
        loads_kv_scales=algorithm != MIXED or bool(named if nested else _is_float(scheme, 8)),
        mentions_kv_cache=bool(scheme or named),
        made_by_fp4mix=maker("exporter") == "fp4mix",
    )


def _without_last_star(pattern: str) -> list[str]:
    if len(pattern) > 1 and pattern.endswith("*") and not pattern.endswith(".*"):
        return [pattern[:-1], pattern[:-1] + ".*"]
    return [pattern]


def _is_float(scheme: object, bits: int) -> bool:
    return isinstance(scheme, dict) and scheme.get("type") == "float" and scheme.get("num_bits") == bits


def _cache_type(stated: Any) -> str | None:
    if isinstance(stated, str):
        return stated.upper() if stated.upper() in ("FP8", "NVFP4") else None
    if _is_float(stated, 8) and stated.get("dynamic") is False:
        return "FP8"
    return "NVFP4" if _is_float(stated, 4) else None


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
