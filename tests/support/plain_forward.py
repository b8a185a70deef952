"""What hooks see in a plain forward pass of a whole transformers model, sharing no code with fp4mix."""

import json
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from tests.support.decode import decode, split_experts
from tests.support.tiny_models import reference_model


def auto_model(source):
    """As a user loads it. Bolt needs remote code, so its language model is put together here."""
    if "llm_config" in json.loads((source / "config.json").read_text()):
        return reference_model(source)
    plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    model, loading = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True, **plain)
    assert not loading["missing_keys"]
    return model.requires_grad_(False)


class _Ranges(TorchFunctionMode):
    """Knows each matrix by its first row, since transformers renames, joins and stacks them."""

    def __init__(self, source):
        super().__init__()
        matrices = {name: array for name, array in split_experts(decode(source)).items() if array.ndim == 2}
        self.names = {array[0].tobytes(): name.removesuffix(".weight") for name, array in matrices.items()}
        self.found = {}

    def note(self, name, tensor):
        self.found[name] = max(self.found.get(name, 0), tensor.abs().max().item())

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            inputs, matrix = args[:2]
            for row in (matrix[0], matrix[len(matrix) // 2]):
                if name := self.names.get(row.numpy().tobytes()):
                    self.note(name, inputs)
        return function(*args, **kwargs or {})


def plain_ranges(model, source, samples):
    """The largest input of each matrix, by its module's stored name, and of each (layer, "k" or "v")."""
    ranges, module = _Ranges(source), sys.modules[type(model).__module__]
    attend = module.eager_attention_forward

    def watch(attention, query, key, value, *more, **options):
        ranges.note((attention.layer_idx, "k"), key)
        ranges.note((attention.layer_idx, "v"), value)
        return attend(attention, query, key, value, *more, **options)

    with mock.patch.object(module, "eager_attention_forward", watch), ranges:
        for ids in samples:
            model(torch.tensor([ids]), use_cache=False)
    return ranges.found


def klds_with_fixed_routing(source, exports, ids):
    """Over all the positions, with the experts that the source chose: a changed choice is mostly noise."""
    routes, topk = [], torch.topk

    def run(model):
        recorded = iter(list(routes))

        def choose(scores, *arguments, **options):
            if (chosen := next(recorded, None)) is None:
                routes.append(chosen := topk(scores, *arguments, **options).indices)
            return scores.gather(-1, chosen), chosen

        with mock.patch.object(torch, "topk", choose), mock.patch.object(torch.Tensor, "topk", choose):
            return model(ids, use_cache=False).logits.double().log_softmax(-1)

    expected = run(reference_model(source))
    found = (run(reference_model(source, decode(out))) for out in exports)
    return [(expected.exp() * (expected - own)).sum(-1).mean().item() for own in found]
