"""The checks in their order, for `verify` and for the end of an export."""

from __future__ import annotations

from collections.abc import Iterator

from fp4mix.checkpoint.quant_config import config_in_force, read_quant_configs, refuse_foreign_format
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError, Progress
from fp4mix.models.model import Model
from fp4mix.models.quantized import QuantizedModel, describe_quantized, refuse_other_formats
from fp4mix.recipes.plan import Plan
from fp4mix.verify.against_source import check_side_files, check_weights
from fp4mix.verify.files import open_despite_faults
from fp4mix.verify.findings import Findings
from fp4mix.verify.structure import check_agreement, check_completeness, check_formats
from fp4mix.verify.values import check_cache, check_finite, check_scales


def check_checkpoint(store: FileStore, source: Model | None, findings: Findings, progress: Progress) -> None:
    if not findings.made_by_fp4mix:
        refuse_foreign_format(store)
    progress("checking headers and scales", 0.0)
    if not (opened := _check_headers_and_scales(store, findings)):
        return
    quantized, sound = opened
    progress("reading the weights", 0.0)
    findings.problems += check_finite(quantized)
    if source:
        progress("comparing with the source", 0.0)
        check_weights(quantized, sound, source, findings)
        check_side_files(quantized, source, findings)


def check_export(store: FileStore, plan: Plan) -> list[str]:
    """The problems of files that were just written. The writer has hashed them and seen every weight."""
    findings = Findings(made_by_fp4mix=True)
    if opened := _check_headers_and_scales(store, findings):
        findings.problems += _departures(opened[0], plan)
    return findings.all_problems()


def _check_headers_and_scales(store: FileStore, findings: Findings) -> tuple[QuantizedModel, set[str]] | None:
    """Returns the model and the matrices in it that can be decoded, or None if it is too damaged."""
    stored = open_despite_faults(store, findings)
    if stored is None:
        return None
    try:
        embedded, separate = read_quant_configs(stored)
        config = config_in_force(embedded, separate, store.label)
    except InputError as error:
        # Without ModelOpt's tensors this is not damage, but another kind of model.
        if not (findings.made_by_fp4mix or any(name.endswith(".weight_scale") for name in stored.tensors)):
            raise
        findings.problems.append(str(error))
        return None
    findings.made_by_fp4mix |= any(each.made_by_fp4mix for each in (embedded, separate) if each)
    if not findings.made_by_fp4mix:
        refuse_other_formats(config, store.label)
    try:
        quantized = describe_quantized(stored, config)
    except InputError as error:
        findings.problems.append(str(error))
        return None
    check_completeness(quantized, findings)
    check_agreement(quantized, embedded, separate, findings)
    sound = check_formats(quantized, findings)
    check_scales(quantized, sound, findings)
    check_cache(quantized, findings)
    return quantized, sound


def _departures(quantized: QuantizedModel, plan: Plan) -> Iterator[str]:
    stored = quantized.checkpoint.stored.tensors
    planned = {spec.name: spec for stage in plan.stages for spec in plan.tensors_of(stage)}
    for name, spec in planned.items():
        if (tensor := stored.get(name)) is None:
            yield f"{name} is missing, and the plan has it."
        elif (tensor.dtype, tensor.shape) != (spec.dtype, spec.shape):
            yield f"{name} is {tensor.dtype} {list(tensor.shape)}, which is not as planned."
    yield from (f"{name} is not in the plan." for name in stored if name not in planned)
    for module in quantized.modules:
        entry = plan.entries.get(module.weights[0].name)
        if entry and entry.format is not module.format:
            yield f"vLLM takes {module.name} as {module.algorithm}, and the plan says {entry.format_name}."
