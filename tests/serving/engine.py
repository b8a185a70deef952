"""Loads a checkpoint in vLLM's engine and reports what it made of it.

Importing vLLM takes far longer than loading a tiny model, and an engine leaves global state behind. So the
test process imports vLLM once and each load happens in a fork.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import threading
import traceback
from dataclasses import dataclass

import numpy as np

PROMPTS = np.random.default_rng(0).integers(21, 384, (15, 12)).tolist()
NEW_TOKENS = 4
TIMEOUT_SECONDS = 900
WARM_MODULES = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.layers.quantization.modelopt",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.nano_nemotron_vl",
)


@dataclass(frozen=True)
class Loaded:
    """By vLLM's own module and parameter names."""

    methods: dict  # The class that runs each layer and, for a quantized one, its weight and input formats.
    unfilled: list  # Parameters of which the checkpoint left any byte unwritten.
    quantized_bytes: int  # Of the matrices that it holds in 4 or 8 bits.
    expert_parameters: dict  # As loaded, before any kernel's repacking.


@dataclass(frozen=True)
class Served:
    loaded: Loaded
    kv_scales: dict  # Attention layer -> (cache dtype, k scale, v scale), as its kernel is given them.
    tokens: list  # Each prompt with its greedy continuation.
    logprobs: list  # Of each of those tokens but the first.


def import_vllm():
    from tqdm import tqdm
    from vllm.plugins import load_general_plugins

    # tqdm's own lock is shared among processes, and a fork that is killed while holding it stops all others.
    tqdm.set_lock(threading.RLock())
    tqdm.monitor_interval = 0
    load_general_plugins()
    for name in WARM_MODULES:
        importlib.import_module(name)
    gc.freeze()  # vLLM collects garbage several times a load, and would scan all of these modules.


def in_fork(function, *arguments, **keywords):
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def child():
        os.setsid()
        try:
            sender.send((True, function(*arguments, **keywords)))
        except BaseException:
            sender.send((False, traceback.format_exc(limit=-8)))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        assert receiver.poll(TIMEOUT_SECONDS), "vLLM did not answer in time"
        succeeded, result = receiver.recv()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With its tensor-parallel workers.
        process.join()
    assert succeeded, result
    return result


def describe_method(method):
    from vllm.model_executor.layers.quantization.utils import quant_utils

    name = type(method).__name__
    if spec := getattr(method, "spec", None):
        keys = {key: name for name, key in vars(quant_utils).items() if isinstance(key, quant_utils.QuantKey)}
        return name, keys[spec.weight], keys.get(spec.activation)
    return name, getattr(getattr(method, "quant_config", None), "quant_method", None)


def load_and_audit(model, load):
    """Load twice, over different filler bytes: whatever then differs was not in the checkpoint."""
    import torch

    parameters = {name: value for name, value in model.named_parameters() if not value.is_meta}
    raw = {name: value.data.view(-1).view(torch.uint8) for name, value in parameters.items()}
    initial = {name: data.clone() for name, data in raw.items()}
    results = []
    for filler in (0x11, 0x22):
        for data in raw.values():
            data.fill_(filler)
        load()
        results.append({name: data.clone() for name, data in raw.items()})
    untouched = {name: results[0][name] != results[1][name] for name in raw}
    for name, mask in untouched.items():
        raw[name][mask] = initial[name][mask]
    return Loaded(
        methods={
            name: describe_method(module.quant_method)
            for name, module in model.named_modules()
            if getattr(module, "quant_method", None)
        },
        unfilled=[name for name, mask in untouched.items() if mask.any()],
        quantized_bytes=sum(
            value.numel()
            for name, value in parameters.items()
            if name.endswith("weight") and value.element_size() == 1
        ),
        expert_parameters={
            name: value.detach().float().numpy().copy()
            for name, value in parameters.items()
            if name.rpartition(".")[2].startswith(("w13_", "w2_"))
        },
    )


def start_engine(folder, on_load, **options):
    from vllm import LLM
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    load_weights = DefaultModelLoader.load_weights

    def audited(loader, model, config):
        on_load(model, load_and_audit(model, lambda: load_weights(loader, model, config)))

    DefaultModelLoader.load_weights = audited
    return LLM(
        str(folder),
        trust_remote_code=True,
        enforce_eager=True,
        max_model_len=256,
        max_num_seqs=len(PROMPTS),
        kv_cache_memory_bytes=32 << 20,
        kernel_config={"enable_jit_warmup": False},
        **{"language_model_only": True} | options,
    )


def inspect_model(model):
    return model.audit, {
        name: (module.kv_cache_dtype, module._k_scale_float, module._v_scale_float)
        for name, module in model.named_modules()
        if hasattr(module, "_k_scale_float")
    }


def generate(folder, **options):
    from vllm import SamplingParams

    engine = start_engine(folder, lambda model, audit: setattr(model, "audit", audit), **options)
    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, prompt_logprobs=0, logprobs=0, ignore_eos=True, detokenize=False
    )
    tokens, logprobs = [], []
    for result in engine.generate([{"prompt_token_ids": ids} for ids in PROMPTS], sampling, use_tqdm=False):
        tokens.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
        places = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        logprobs.append([place[token].logprob for token, place in zip(tokens[-1][1:], places, strict=True)])
    return Served(*engine.apply_model(inspect_model)[0], tokens, logprobs)


class StopAfterLoading(BaseException):
    pass


def waive_kernels():
    """Let vLLM build layers for which a CPU has no kernel. They must never run."""
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.quantization import fp8, modelopt
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

    pick_backend = current_platform.get_attn_backend_cls

    def any_backend(selected, attn_selector_config, **more):
        CPUMLAImpl.is_sparse = attn_selector_config.use_sparse
        plain = attn_selector_config._replace(use_sparse=False, kv_cache_dtype="auto")
        return pick_backend(selected, plain, **more)

    current_platform.get_attn_backend_cls = any_backend
    modelopt.select_fp8_moe_backend = fp8.select_fp8_moe_backend = lambda **_: (None, None)
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: []


def load_without_kernels(folder, draft=False, **options):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    def stop(model, audit):
        if draft and "MTP" not in type(model).__name__:  # As the GPU's runner would go on.
            config = get_current_vllm_config()
            drafting = config.speculative_config
            get_model(
                vllm_config=drafting.apply_draft_overrides(config), model_config=drafting.draft_model_config
            )
        raise StopAfterLoading(audit)

    waive_kernels()
    if draft:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    try:
        start_engine(folder, stop, enable_prefix_caching=False, **options)
    except StopAfterLoading as stopped:
        return stopped.args[0]
    raise AssertionError("vLLM loaded no weights")


def serve(folder, **options):
    """Load the checkpoint, score PROMPTS and continue them. `options` are those of `vllm.LLM`."""
    return in_fork(generate, folder, **options)


def load(folder, **options):
    """Load the weights and stop, for what cannot run on a CPU. `draft=True` reports on the draft model."""
    return in_fork(load_without_kernels, folder, **options)
