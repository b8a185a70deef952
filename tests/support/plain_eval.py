"""llama-perplexity's figures from whole transformers models, sharing no code with fp4mix."""

import json
import re
import sys
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.overrides import TorchFunctionMode

from tests.support.decode import decode, read_tensors
from tests.support.tiny_models import reference_model, transformers_name

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def cut(source, text, chunks, length, bos=None):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    ids = tokenizer.encode(text.removesuffix("\n"), add_special_tokens=False).ids
    ids = torch.tensor(([] if bos is None else [bos]) + ids)[: chunks * length].reshape(chunks, length)
    if bos is not None:
        ids[:, 0] = bos
    return ids


def e4m3(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def fp8(inputs, scale=None):
    scale = scale or inputs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return e4m3(inputs / scale) * scale


def nvfp4(inputs, scale):
    blocks = inputs.unflatten(-1, (-1, 16))
    step = e4m3(blocks.abs().amax(-1, keepdim=True) / (6 * scale)) * scale
    nearest = ((blocks.abs() / step.clamp(min=1e-30))[..., None] - E2M1).abs().argmin(-1)
    return (E2M1[nearest] * blocks.sign() * step).flatten(-2)


class RoundInputs(TorchFunctionMode):
    """Knows each matrix by its address, since transformers' experts are no modules to hook."""

    def __init__(self, model, out, is_rounded):
        super().__init__()
        config, stored = json.loads((out / "config.json").read_text()), read_tensors(out)
        parameters, self.roundings, scales = dict(model.named_parameters()), {}, {}
        for name, array in stored.items():
            if array.dtype.itemsize == 1 and name.endswith(".weight") and is_rounded(name):
                own = re.sub(r"experts\.\d+\.(\w+)\.weight", r"experts.\1", transformers_name(name, config))
                own = own if own in parameters else re.sub("(gate|up)_proj", "gate_up_proj", own)
                scale = stored.get(name.removesuffix("weight") + "input_scale")
                if scale is not None or array.dtype != np.uint8:
                    scales[own] = scale is not None and max(float(scale), scales.get(own, 0))
                    rounding = nvfp4 if array.dtype == np.uint8 else fp8
                    self.roundings[parameters[own].untyped_storage().data_ptr()] = (rounding, scales[own])

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            rounding, scale = self.roundings.get(args[1].untyped_storage().data_ptr(), (None, None))
            args = (rounding(args[0], scale), *args[1:]) if rounding else args
        return function(*args, **kwargs or {})


@contextmanager
def as_served(model, out, unrounded=None):
    """`unrounded` plants a fault: it finds the names of matrices and cache scales to leave out."""

    def is_rounded(name):
        return not (unrounded and re.search(unrounded, name))

    scales = {
        (int(match[1]), match[2]): float(value)
        for name, value in read_tensors(out).items()
        if (match := re.search(r"layers\.(\d+)\..*\.([kv])_scale", name)) and is_rounded(name)
    }
    module = sys.modules[type(model).__module__]
    attend = module.eager_attention_forward

    def attend_through_cache(attention, query, key, value, *more, **options):
        key_scale, value_scale = (scales.get((attention.layer_idx, part)) for part in "kv")
        key = fp8(key, key_scale) if key_scale else key
        value = fp8(value, value_scale) if value_scale else value
        return attend(attention, query, key, value, *more, **options)

    with (
        mock.patch.object(module, "eager_attention_forward", attend_through_cache),
        RoundInputs(model, out, is_rounded),
    ):
        yield


def log_probabilities(model, ids):
    with torch.no_grad():
        return model(ids, use_cache=False).logits[:, ids.shape[1] // 2 : -1].double().log_softmax(-1)


def plain_figures(source, out, ids, simulate=False, unrounded=None):
    quantized = reference_model(source, decode(out))
    with as_served(quantized, out, unrounded) if simulate else nullcontext():
        found = log_probabilities(quantized, ids)
    expected = log_probabilities(reference_model(source), ids)
    kld = (expected.exp() * (expected - found) * (expected > -16)).sum(-1).flatten()
    following = ids[:, ids.shape[1] // 2 + 1 :, None]
    figures = {
        "kld": kld.mean(),
        "kld_stderr": kld.std() / len(kld) ** 0.5,
        "kld_p99": kld.quantile(0.99),
        "same_top": (expected.argmax(-1) == found.argmax(-1)).double().mean(),
        "perplexity": found.gather(-1, following).mean().neg().exp(),
        "source_perplexity": expected.gather(-1, following).mean().neg().exp(),
    }
    return {key: float(value) for key, value in figures.items()}
