"""The largest inputs in a plain forward pass of any transformers model, sharing no code with fp4mix."""

import re
import sys
from contextlib import ExitStack
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


class PlainRanges(TorchFunctionMode):
    """Knows a matrix by its first row, or its middle one if transformers joins a gate and an up."""

    def __init__(self, model, samples):
        super().__init__()
        self._rows, self._amaxes, self.cache = {}, {}, {}
        names = {module: name for name, module in model.named_modules()}

        def watch(attend):
            def watched(attention, query, key, value, *more, **options):
                layer = int(re.search(r"\.(\d+)\.", names[attention])[1])
                for part, rows in (("k", key), ("v", value)):
                    self.cache[layer, part] = max(self.cache.get((layer, part), 0), rows.abs().max().item())
                return attend(attention, query, key, value, *more, **options)

            return watched

        with ExitStack() as patches, torch.no_grad(), self:
            for file in {sys.modules[type(module).__module__] for module in names}:
                if attend := getattr(file, "eager_attention_forward", None):
                    patches.enter_context(mock.patch.object(file, "eager_attention_forward", watch(attend)))
            for ids in samples:
                model(input_ids=torch.tensor([ids]), use_cache=False)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            self._note(*args[:2])
        elif function.__name__ == "matmul" and args[1].ndim == 2:
            self._note(args[0], args[1].T)
        elif function is torch.bmm and isinstance(args[1], torch.nn.Parameter):
            for inputs, matrix in zip(*args, strict=True):
                self._note(inputs, matrix.T)
        return function(*args, **kwargs or {})

    def _note(self, inputs, matrix):
        if inputs.any():
            for row in (matrix[0], matrix[len(matrix) // 2]):
                key = row.detach().numpy().tobytes()
                self._rows[key] = row
                self._amaxes[key] = max(self._amaxes.get(key, 0), inputs.abs().max().item())

    def of(self, rounded):
        """For the matrix that this one was rounded from. None: no such matrix was run."""
        first = torch.from_numpy(rounded[0])
        keys = [key for key, row in self._rows.items() if row.shape == first.shape]
        if not keys:
            return None
        likeness = torch.cosine_similarity(torch.stack([self._rows[key] for key in keys]), first[None])
        return self._amaxes[keys[likeness.argmax()]] if likeness.max() > 0.95 else None
