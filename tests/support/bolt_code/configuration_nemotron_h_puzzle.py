"""A stand-in for Bolt's remote text config: the per-layer sizes that vLLM asks it for."""

from types import SimpleNamespace

from transformers import PretrainedConfig

LETTERS = {"mamba": "M", "moe": "E", "attention": "*", "mlp": "-"}


class NemotronHPuzzleConfig(PretrainedConfig):
    model_type = "nemotron_h_puzzle"

    def __init__(self, block_configs=(), **settings):
        self.block_configs = list(block_configs)
        self.hybrid_override_pattern = "".join(LETTERS[block["block_type"]] for block in block_configs)
        settings.update(hybrid_override_pattern=self.hybrid_override_pattern)
        settings.update(num_hidden_layers=len(block_configs))
        super().__init__(**settings)

    def get_nemotron_h_config_for_layer(self, index):
        return SimpleNamespace(**{**vars(self), **self.block_configs[index]})
