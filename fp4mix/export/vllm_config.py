"""The two descriptions of a checkpoint's formats that vLLM reads, in ModelOpt's spelling."""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import PureWindowsPath
from typing import Any

from fp4mix.quantize.formats.vllm import VLLM_FORMATS
from fp4mix.recipes.plan import Plan

# The release of ModelOpt whose format this is. vLLM refuses any other producer's name.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
# Without every one of these keys vLLM drops the KV scales and says nothing.
_FP8_KV_SCHEME = {"dynamic": False, "num_bits": 8, "type": "float"}


def _quantized_layers(plan: Plan) -> dict[str, dict[str, Any]]:
    layers = {}
    for entry in plan.entries.values():
        if entry.format:
            number_format = VLLM_FORMATS[entry.format.name]
            blocks = {"group_size": number_format.row_multiple} if number_format.row_multiple > 1 else {}
            # vLLM runs a layer's routed experts as one module. TensorRT-LLM looks for their matrices' keys.
            whole = [] if entry.weight.expert is None else [entry.weight.group]
            for module in (*whole, entry.weight.module):
                layers[module] = {"quant_algo": number_format.algorithm, **blocks}
    return layers


def _ignored(plan: Plan) -> list[str]:
    """Routed experts that are not listed would take a neighbour's format.

    Nothing else is named here: unlisted linears are unquantized anyway, and these names match as substrings.
    """
    kept = (entry.weight for entry in plan.entries.values() if not entry.format)
    return list(dict.fromkeys(w.group for w in kept if w.expert is not None and not w.protected))


def without_origin_path(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers may have noted the folder that a model came from. Its base name is enough to publish."""
    cleaned = {
        key: without_origin_path(value) if isinstance(value, dict) else value for key, value in config.items()
    }
    if isinstance(origin := cleaned.get("_name_or_path"), str) and re.match(r"[/~.]|\w:\\", origin):
        cleaned["_name_or_path"] = PureWindowsPath(origin).name
    return cleaned


def build_configs(plan: Plan) -> tuple[dict[str, Any], dict[str, Any]]:
    """`quantization_config` for config.json, and hf_quant_config.json."""
    layers, ignored = _quantized_layers(plan), _ignored(plan)
    makers = {"producer": _PRODUCER, "exporter": {"name": "fp4mix", "version": metadata.version("fp4mix")}}
    embedded = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        **({"kv_cache_scheme": _FP8_KV_SCHEME} if plan.kv_scales else {}),
        **makers,
        "ignore": ignored,
        "quantized_layers": layers,
    }
    separate = {
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_quant_algo": "FP8" if plan.kv_scales else None,
        "exclude_modules": ignored,
        "quantized_layers": layers,
    }
    return embedded, {**makers, "quantization": separate}
