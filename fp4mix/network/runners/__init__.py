"""How each family's layers are built from transformers' classes."""

from collections.abc import Callable

from fp4mix.models.model import Model
from fp4mix.network.layers import Runner
from fp4mix.network.runners.gemma4 import Gemma4Runner
from fp4mix.network.runners.llama import LlamaRunner
from fp4mix.network.runners.moe import MoeRunner
from fp4mix.network.runners.nemotron_h import NemotronRunner

# By the family's name.
_RUNNERS: dict[str, Callable[[Model], Runner]] = {
    "gemma4": Gemma4Runner,
    "llama": LlamaRunner,
    "moe": MoeRunner,
    "nemotron_h": NemotronRunner,
}


def runner_for(model: Model) -> Runner:
    return _RUNNERS[model.family.name](model)
