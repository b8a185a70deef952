"""The memory and the disk that an export needs, and whether this machine has them."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fp4mix.errors import InputError
from fp4mix.export.destination import nearest_existing
from fp4mix.export.job import Job
from fp4mix.export.targets.base import Target
from fp4mix.export.workspace import Workspace
from fp4mix.inputs import format_size
from fp4mix.machine import memory_limit, thread_count
from fp4mix.models.families.base import Config
from fp4mix.network.limits import CPU_ACTIVATION_BYTES, EXPERT_TOKENS, cpu_batch_tokens
from fp4mix.recipes.plan import Entry, Plan

_MIB = 1 << 20
_F32 = 4
# Fitted to the peaks that benchmarks/bolt_blocks.py prints beside these estimates.
_LIGHT_PROCESS, _TORCH_PROCESS = 250 * _MIB, 600 * _MIB
_BYTES_A_THREAD, _BYTES_A_WEIGHT = 40 * _MIB, 6000
# A batch's temporaries, in copies of the layer's widest output for a thousand tokens.
_BATCH_COPIES = 8
# A longer sample is a batch of its own. It takes copies of the residual stream and of the widest input.
_STREAM_COPIES, _INPUT_COPIES = 4, 5
# Sparse attention's indexer scores every pair of a sample's tokens, in each of its heads.
_SCORE_COPIES = 3
# The guard holds two experts, as read and as stacked. Rounding one takes less.
_EXPERT_COPIES = 4
# Whatever spills, memory holds each token's id, and its place in the queue of each of its experts.
_BYTES_A_TOKEN, _BYTES_A_ROUTE = 48, 40
# The square matrices that are alive at once while a covariance is factored.
_COVARIANCE_COPIES = 5
# A layer's experts share a prior: the covariance of all their inputs, and its refit.
_PRIOR_COPIES = 2
# Measuring for a size budget holds a layer's weights, their gradient and its squares, and autograd keeps
# this many copies of the widest output for one sample.
_MEASURING_COPIES, _AUTOGRAD_COPIES = 3, 16
_CONFIGS_AND_REPORT = 1000


@dataclass(frozen=True)
class Needs:
    # Of one process on a CPU.
    memory: int
    # Beside the output, the output included. Downloads come on top.
    disk: int


def estimate_needs(target: Target, tokens: int, processes: int = 1, longest: int | None = None) -> Needs:
    """`longest` is the length of the longest sample, if they are loaded: some rows are not cut."""
    plan = target.plan
    longest = longest or plan.recipe.calibration.seq_len
    sizes = plan.model.checkpoint.store.sizes
    disk = target.disk_bytes(tokens) + sum(sizes[name] for name in target.side_files().values())
    disk += _CONFIGS_AND_REPORT * len(plan.entries)
    memory = _BYTES_A_WEIGHT * len(plan.entries) + _BYTES_A_THREAD * thread_count()
    if not plan.calibrated:
        return Needs(memory + _LIGHT_PROCESS, disk)
    layers = [stage.entries for stage in plan.stages if stage.layer is not None]
    streams = 2 if plan.rounding.feeds_back else 1
    column = _F32 * streams * tokens
    hidden = plan.model.width
    widest = max((entry.weight.columns for layer in layers for entry in _dense(layer)), default=hidden)
    residual = hidden * _largest(plan.model.text_config, "hc_mult", "hc_count", "altup_num_inputs", least=1)
    # The residual stream, attention's output, and an MLP's input and inner activations are held together.
    activations = column * (residual + 2 * hidden + widest)
    # Beside those, experts keep their outputs, and Gemma its shared cache.
    held = min((activations + column * hidden) // processes, CPU_ACTIVATION_BYTES)
    peaks = [_layer_memory(plan, layer, tokens, longest) for layer in layers]
    if target.request.target_size:
        peaks += [_measuring_memory(layer, longest) for layer in layers]
    memory += _TORCH_PROCESS + held + max(peaks)
    routes = _largest(plan.model.text_config, "num_experts_per_tok", "top_k_experts", "moe_topk", least=0)
    memory += tokens * (_BYTES_A_TOKEN + _BYTES_A_ROUTE * routes)
    # The residual stream is saved after each layer, and the copy before it stays until that is safe.
    return Needs(
        memory, disk + (activations if held < activations // processes else 0) + 2 * column * residual
    )


def _dense(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.weight.expert is None and len(entry.weight.shape) == 2]


def _largest(config: Config, *keys: str, least: int) -> int:
    blocks = (config, *(config.get("block_configs") or ()))
    counts = (block.get(key) for block in blocks if isinstance(block, dict) for key in keys)
    return max([least, *(count for count in counts if isinstance(count, int))])


def _layer_memory(plan: Plan, entries: Sequence[Entry], tokens: int, longest: int) -> int:
    dense, hidden = _dense(entries), plan.model.width
    expert = [entry.weight for entry in entries if entry.weight.expert == 0]
    outputs = max((entry.weight.rows for entry in dense), default=0)
    inputs = max((entry.weight.columns for entry in dense), default=0)
    values = sum(entry.weight.parameters for entry in dense) + max(
        _BATCH_COPIES * cpu_batch_tokens(hidden) * outputs,
        longest * (_STREAM_COPIES * hidden + _INPUT_COPIES * inputs),
        sum(_EXPERT_COPIES * each.parameters + 2 * min(tokens, EXPERT_TOKENS) * each.rows for each in expert),
    )
    values += _SCORE_COPIES * longest**2 * _largest(plan.model.text_config, "index_n_heads", least=0)
    if plan.rounding.feeds_back:
        values += sum(entry.weight.parameters for entry in dense if entry.format)
        values += _COVARIANCE_COPIES * max((e.weight.columns**2 for e in entries if e.format), default=0)
        values += _PRIOR_COPIES * max((each.columns**2 for each in expert if each.split == "rows"), default=0)
    return _F32 * values


def _measuring_memory(entries: Sequence[Entry], longest: int) -> int:
    dense = [entry.weight for entry in _dense(entries)]
    outputs = longest * max((weight.rows for weight in dense), default=0)
    return _F32 * (
        _MEASURING_COPIES * sum(weight.parameters for weight in dense) + _AUTOGRAD_COPIES * outputs
    )


def check_resources(jobs: Sequence[Job], processes: int) -> None:
    """Refuse unless the memory holds the last job, and the disks hold them all."""
    needs = []
    for job in jobs:
        lengths = [len(sample.input_ids) for sample in job.samples or ()]
        needs.append(estimate_needs(job.target, sum(lengths), processes, max(lengths, default=None)))
    # Each rank on this machine takes its own memory, and streams its own shards.
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if (memory := needs[-1].memory * local_ranks) > (limit := memory_limit()):
        raise InputError(
            f"The export needs about {format_size(memory)} of memory, and this machine allows "
            f"{format_size(limit)}. Pass --rounding search, which needs far less, or use shorter samples "
            "or fewer processes."
        )
    wanted = [
        (job.output.parent, max(0, need.disk - Workspace(job.output, job.target.variant).used_bytes()))
        for job, need in zip(jobs, needs, strict=True)
    ]
    advice = "Free some space, or choose another output."
    for checkpoint, streamed in {
        job.plan.model.checkpoint: job.options.stream_download for job in jobs
    }.items():
        if downloads := checkpoint.store.download_room(checkpoint.shards):
            wanted.append((downloads[0], downloads[1] * (local_ranks if streamed else 1)))
            if downloads[1] and not streamed:
                advice = "Free some space, or pass --stream-download to hold only a few shards at a time."
    totals: Counter[int] = Counter()
    for path, size in wanted:
        folder = nearest_existing(path)
        disk = folder.stat().st_dev
        totals[disk] += size
        if totals[disk] > (free := shutil.disk_usage(folder).free):
            who = "The export needs" if len(jobs) == 1 else "With the jobs before it, this one needs"
            raise InputError(
                f"{who} {format_size(totals[disk])} on the disk of {folder}, which has "
                f"{format_size(free)} free. {advice}"
            )
