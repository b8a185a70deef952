"""transformers' own model with no weights in it. Each parameter asks for its values when it is used."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from fp4mix.models.families.base import Config
from fp4mix.models.model import Model
from fp4mix.models.weights import Weight
from fp4mix.network.adapters import adapt, is_experts, is_linear, nemotron_configs
from fp4mix.network.attention import CacheTap, lean_attention
from fp4mix.network.deferred import Deferred, overriding

# Experts are streamed past their module. It holds only these first few, for the guard to compare with.
HELD_EXPERTS = 2


class Values(Protocol):
    """The values of parameters, by transformers' names for them."""

    def tensor(self, key: str) -> Tensor: ...

    def multiply(self, key: str, inputs: Tensor) -> Tensor: ...

    def look_up(self, key: str, ids: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Origin:
    """How transformers makes one or several parameters of the source's tensors."""

    first_key: str
    converter: WeightConverter | None
    # The tensors' names, each with the converter's pattern for it.
    tensors: dict[str, Any]


class Skeleton:
    _values: Callable[[str], Values]

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        with torch.device("meta"):
            self.network, wrapper = _build(model)
        self.network.eval()
        self.names = {module: name for name, module in self.network.named_modules()}
        self.embedding, self.head = self.network.get_input_embeddings(), self.network.get_output_embeddings()
        self.origins = self._find_origins(wrapper)
        start = model.layer_prefix(0)
        first = next(key for key, origin in self.origins.items() if min(origin.tensors).startswith(start))
        lists = (module for module in self.names if isinstance(module, nn.ModuleList))
        layers = list(next(each for each in lists if first.startswith(self.names[each] + ".")))
        if len(layers) < model.layer_count:
            raise ValueError(f"transformers makes {len(layers)} layers of its {model.layer_count}")
        # The modules that run one after the other, each a stage.
        self.chain = [*layers[: model.layer_count], self.head]
        self.parameters: dict[str, Deferred] = {}
        # How many experts each of their parameters would hold.
        self.experts: dict[str, int] = {}
        self._compute_buffers()
        for module in self.names:
            adapt(module, self.network.config.get_text_config())
            self._defer(module)
        # Dynamic rotary embeddings remember the longest sample.
        self._forgetful = [module for module in self.names if hasattr(module, "max_seq_len_cached")]

    def _find_origins(self, wrapper: str) -> dict[str, Origin]:
        network, model = self.network, self.model
        origins: dict[str, Origin] = {}
        transforms, keys = get_model_conversion_mapping(network), network.state_dict()
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        held = {weight.tensor for weight in model.weights.values() if (weight.expert or 0) < HELD_EXPERTS}
        for name in sorted(held, key=dot_natural_key):
            own = name.replace(wrapper, "")
            key, pattern = rename_source_key(own, renamings, converters, network.base_model_prefix, keys)
            key, pattern = (own, None) if key not in keys else (key, pattern)
            converter = by_pattern.get(pattern or "")
            if key in keys:
                origin = origins.setdefault(key, Origin(key, converter, {}))
                origin.tensors[name] = pattern
                targets = converter.target_patterns if converter else [key]
                origins |= {key.replace(targets[0], target): origin for target in targets}
        for tied, key in network.get_expanded_tied_weights_keys(all_submodels=True).items():
            if found := origins.get(tied) or origins.get(key):
                origins = {key: found, tied: found} | origins
        for module, end in ((self.embedding, model.embeddings), (self.head, model.head)):
            if end is None or module is None:
                raise ValueError("its embeddings or its head cannot be found")
            if (key := self.key(module)) not in origins or end not in origins[key].tensors:
                origins[key] = Origin(key, None, {end: None})
        return origins

    def _compute_buffers(self) -> None:
        """Those that no checkpoint stores. One that transformers leaves out stays NaN, and shows."""
        for parameter in self.network.parameters():
            parameter._is_hf_initialized = True
        for module in self.names:
            for name in module._non_persistent_buffers_set:
                if (buffer := module._buffers[name]) is not None:
                    fill = math.nan if buffer.is_floating_point() else 0
                    module._buffers[name] = torch.full_like(buffer, fill, device=self.device)
        self.network.initialize_weights()

    def _defer(self, module: Any) -> None:
        for table in (module._parameters, module._buffers):
            for name, empty in table.items():
                if empty is not None and name not in module._non_persistent_buffers_set:
                    key = self.key(module, name)
                    shape = empty.shape
                    if is_experts(module):
                        self.experts[key], shape = shape[0], (HELD_EXPERTS, *shape[1:])
                    dtype = torch.float32 if empty.is_floating_point() else empty.dtype
                    asks = {"fetch": partial(self._ask, "tensor", key), "_is_param": True}
                    asks["look_up"] = partial(self._ask, "look_up", key)
                    table[name] = self.parameters[key] = Deferred.of(shape, dtype, self.device, **asks)
        if is_linear(module):
            multiply, bias = partial(self._ask, "multiply", self.key(module)), module.bias
            module.forward = multiply if bias is None else lambda inputs: multiply(inputs) + bias

    def _ask(self, method: str, key: str, *inputs: Tensor) -> Tensor:
        return getattr(self._values(key), method)(key, *inputs)

    def key(self, module: nn.Module, name: str = "weight") -> str:
        return f"{self.names[module]}.{name}".lstrip(".")

    def weight(self, key: str) -> Weight | None:
        """The source's weight that this parameter is, unless transformers converts it."""
        origin = self.origins[key]
        return None if origin.converter else self.model.weights.get(min(origin.tensors))

    def stored(self, key: str) -> list[Weight]:
        return [self.model.weights[name] for name in self.origins[key].tensors]

    def matrices(self, key: str) -> list[Weight]:
        """The quantizable weights that a linear layer's rows come from, which may be joined or split."""
        weights = self.stored(key)
        fit = all(not each.protected and each.columns == self.parameters[key].shape[1] for each in weights)
        return weights if fit else []

    @contextmanager
    def filled(self, values: Callable[[str], Values]) -> Iterator[None]:
        """`values` says where each parameter comes from meanwhile."""
        self._values = values
        kept = [vars(module) | {"_buffers": dict(module._buffers)} for module in self._forgetful]
        try:
            yield
        finally:
            del self._values
            for module, attributes in zip(self._forgetful, kept, strict=True):
                vars(module).update(attributes)

    def forward(
        self, ids: Tensor, values: Callable[[str], Values], forwards: Any, tap: CacheTap | None = None
    ) -> Any:
        """The model's own forward pass, with `forwards` in place of some modules."""
        with self.filled(values), lean_attention(tap), overriding(forwards):
            return self.network(input_ids=ids, use_cache=False, return_dict=True)


def _build(model: Model) -> tuple[Any, str]:
    """The model, and the part of the source's names that it lacks if it was built without its wrapper."""
    plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    whole, text = model.checkpoint.config, model.text_config
    if str(text.get("model_type")).startswith("nemotron_h"):
        configs = nemotron_configs(text)
        network = AutoModelForCausalLM.from_config(_config(configs[0]), **plain)
        for index, block in enumerate(blocks := network.model.layers):
            own = _config(configs[index], attn_implementation="eager", experts_implementation="eager")
            blocks[index] = type(block)(own, index)
        return network, "language_model."
    if whole.get("model_type") in transformers.CONFIG_MAPPING:
        # Some towers need libraries that text does not.
        with suppress(ImportError):
            config = _config(whole)
            has_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            kind = AutoModelForImageTextToText if has_images else AutoModelForCausalLM
            return kind.from_config(config, **plain), ""
    return AutoModelForCausalLM.from_config(_config(text), **plain), "language_model."


def _config(fields: Config, **options: str) -> Any:
    """Read from a file, since only then does transformers decode Infinity and redirect old model types."""
    kept = {key: value for key, value in fields.items() if key not in ("auto_map", "quantization_config")}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(kept))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **options)
    # vLLM derives it, and transformers' Ministral does not.
    if config.model_type == "ministral" and not config.head_dim:
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config
