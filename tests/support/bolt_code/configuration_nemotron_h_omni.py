"""A stand-in for Bolt's remote wrapper config."""

from transformers import PretrainedConfig

from .configuration_nemotron_h_puzzle import NemotronHPuzzleConfig


class NemotronH_Omni_Reasoning_V3_Config(PretrainedConfig):
    model_type = "nemotron_h_omni"

    def __init__(self, llm_config=None, vision_config=None, **settings):
        super().__init__(**settings)
        self.llm_config = NemotronHPuzzleConfig(**(llm_config or {}))
        self.vision_config = PretrainedConfig(**(vision_config or {}))
