"""What the headers and the configs tell: vLLM finds every tensor, in the format that it expects."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fp4mix.checkpoint.quant_config import HF_QUANT_CONFIG_NAME, MIXED, QuantConfig, served_name
from fp4mix.checkpoint.source import CONFIG_NAME
from fp4mix.checkpoint.tensors import QUANTIZABLE_DTYPES
from fp4mix.models.quantized import SCALE_PARTS, QuantizedModel
from fp4mix.models.roles import UNKNOWN_MODULE
from fp4mix.models.shapes import misfits, missing_tensors
from fp4mix.models.stacks import UNSPLIT_STACKS
from fp4mix.models.weights import Weight
from fp4mix.quantize.grids import BLOCK
from fp4mix.recipes.planning import why_unfit
from fp4mix.verify.findings import Findings


def check_completeness(quantized: QuantizedModel, findings: Findings) -> None:
    model, stored = quantized.model, quantized.checkpoint.stored.tensors
    findings.problems += [
        f"{name} is missing, which {CONFIG_NAME} implies." for name in missing_tensors(model)
    ]
    findings.problems += misfits(model)
    for name in stored:
        module, _, part = name.rpartition(".")
        if part in SCALE_PARTS and f"{module}.weight" not in stored:
            findings.problems.append(f"{name} scales nothing: {module}.weight is missing.")
    if not model.family.has_shapes:
        findings.warnings.append(
            f"fp4mix does not know all the tensors of model_type {model.text_config.get('model_type')!r}, so "
            "only --source or a manifest can show that none is missing."
        )
    has_tower = any(weight.component == "vision" for weight in model.layers[None])
    if model.checkpoint.config.get("vision_config") and not has_tower:
        findings.warnings.append(f"{CONFIG_NAME} describes a vision tower, and there are no weights for it.")


def check_formats(quantized: QuantizedModel, findings: Findings) -> set[str]:
    """Returns the names of the quantized matrices that can be decoded."""
    config, parts, sound = quantized.config, quantized.checkpoint.parts, set()
    for module in quantized.modules:
        faults = list(quantized.faults(module))
        findings.problems += faults
        for weight in module.weights:
            if weight.name not in parts:
                if weight.dtype not in QUANTIZABLE_DTYPES:
                    findings.problems.append(f"{weight.name} is {weight.dtype}, and has no scales.")
                continue
            if weight.protected and _is_never_quantized(quantized, weight):
                findings.problems.append(f"{weight.name} is quantized, and must not be: {weight.protected}.")
            if not module.format or (faults and any(quantized.part_faults(weight, module.format))):
                continue
            sound.add(weight.name)
            if reason := why_unfit(weight, module.format):
                findings.problems.append(f"{module.name} cannot be {module.algorithm}: {reason}.")
            if module.format.input_range is None and "input_scale" in parts[weight.name]:
                findings.oddities.append(
                    f"{weight.module}.input_scale is dropped: {module.algorithm} has none."
                )
    findings.problems += [
        f"{config.file} gives NVFP4 the group_size {size}, and vLLM's kernels take only {BLOCK}."
        for size in sorted(config.group_sizes - {BLOCK})
    ]
    _check_listed(quantized, findings)
    return sound


def _is_never_quantized(quantized: QuantizedModel, weight: Weight) -> bool:
    """fp4mix protects more than this, for want of knowing how vLLM loads it."""
    model = quantized.model
    if weight.component == "embeddings":
        return model.head == model.embeddings
    return weight.protected not in (UNKNOWN_MODULE, *UNSPLIT_STACKS) and weight.component != "audio"


def _check_listed(quantized: QuantizedModel, findings: Findings) -> None:
    """vLLM reads one key for a module, and ignores those that name none."""
    config, key_of = quantized.config, quantized.model.family.key
    modules = {served_name(key_of(module.name)): module for module in quantized.modules}
    for module in quantized.modules:
        if not module.name.endswith(".experts"):
            modules |= {served_name(key_of(weight.module)): module for weight in module.weights}
        if module.name.endswith(".lm_head"):
            modules["lm_head"] = module
    for key, algorithm in config.layers.items():
        block, experts, _ = key.partition(".experts.")
        found = modules.get(f"{block}.experts" if experts else key)
        if found is None:
            findings.oddities.append(f"{config.file} lists {key}, which is no quantized module on disk.")
        elif found.algorithm not in (None, algorithm):
            findings.problems.append(
                f"{config.file} lists {key} as {algorithm}, and vLLM runs all of {found.name} as "
                f"{found.algorithm}."
            )


def check_agreement(
    quantized: QuantizedModel, embedded: QuantConfig | None, separate: QuantConfig | None, findings: Findings
) -> None:
    """vLLM reads one of the two configs, and other programs the other."""
    if embedded and separate:
        findings.problems += (
            f"{CONFIG_NAME} and {HF_QUANT_CONFIG_NAME} disagree on {subject}: {ours or 'none'} and "
            f"{theirs or 'none'}."
            for subject, ours, theirs in _statements(quantized, embedded, separate)
            if ours != theirs
        )
    else:
        absent = HF_QUANT_CONFIG_NAME if embedded else f"The quantization_config of {CONFIG_NAME}"
        findings.oddities.append(f"{absent} is missing.")


def _statements(
    quantized: QuantizedModel, embedded: QuantConfig, separate: QuantConfig
) -> Iterator[tuple[str, object, object]]:
    yield "the quant_algo", embedded.algorithm, separate.algorithm
    yield "the KV cache", embedded.kv_cache, separate.kv_cache
    if embedded.group_sizes and separate.group_sizes:
        yield "the group_size", sorted(embedded.group_sizes), sorted(separate.group_sizes)
    is_left_to_the_other = embedded.algorithm == MIXED and not embedded.layers
    if is_left_to_the_other or (embedded.layers, embedded.excluded) == (separate.layers, separate.excluded):
        return
    for ours, theirs in zip(quantized.modules, replace(quantized, config=separate).modules, strict=True):
        yield f"the format of {ours.name}", ours.algorithm, theirs.algorithm
    for key in {**embedded.layers, **separate.layers}:
        yield f"the key {key}", embedded.layers.get(key), separate.layers.get(key)
