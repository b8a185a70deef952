"""Images through transformers' vision tower and projector, into the language model's input embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from fp4mix.calibration.data.encoder import Sample
from fp4mix.calibration.data.image_inputs import image_layout
from fp4mix.calibration.data.tokenizer import text_setting
from fp4mix.checkpoint.source import Checkpoint
from fp4mix.errors import InputError

_VISION_PREFIXES = ("vision_", "mlp1.", "multi_modal_projector.")
# Not in the checkpoint: the tower has no LayerScale, so transformers fills in ones. Images use no other.
_NOT_STORED = ("language_model.", ".lambda1", ".video_patch_projection.", ".summary_idxs")


class ImageEmbedder:
    """Holds the tower and the projector in F32, and none of the language model."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device | str = "cpu") -> None:
        self.layout = image_layout(checkpoint.store, checkpoint.config)
        self.device = device
        self.model = _load_vision(checkpoint).to(device)

    @torch.no_grad()
    def merge(self, sample: Sample, embeddings: Tensor) -> Tensor:
        """The sample's token embeddings [tokens, hidden], with its images in their placeholders."""
        if not sample.images:
            return embeddings
        with _quiet():
            features = [
                self.model.get_image_features(
                    self.layout.patches(picture).to(self.device),
                    torch.tensor([picture.grid], device=self.device),
                    return_dict=True,
                ).pooler_output[0]
                for picture in sample.images
            ]
        merged = embeddings.clone()
        merged[torch.from_numpy(sample.input_ids == self.layout.token_id)] = torch.cat(features).to(merged)
        return merged


def vision_tensors(checkpoint: Checkpoint) -> list[str]:
    """The tensors that `ImageEmbedder` reads."""
    return [name for name in checkpoint.tensors if name.startswith(_VISION_PREFIXES)]


def _load_vision(checkpoint: Checkpoint) -> Any:
    label, state = checkpoint.store.label, {}
    for name in vision_tensors(checkpoint):
        array = checkpoint.read(name)
        state[name] = torch.from_numpy(array if array.dtype.kind == "i" else array.astype(np.float32))
    try:
        with _quiet():
            wrapper: Any = transformers.NemotronH_Omni_Reasoning_V3
            model, report = wrapper.from_pretrained(
                None,
                config=_vision_config(checkpoint.config),
                state_dict=state,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    except Exception as error:  # Its validators raise errors of many kinds.
        raise InputError(
            f"transformers cannot build the vision tower of {label}: {error} Use data without images."
        ) from error
    wrong = [name for name in report["missing_keys"] if not any(part in name for part in _NOT_STORED)]
    wrong += [name for name, *_ in report["mismatched_keys"]]
    if wrong:
        raise InputError(
            f"The vision tower of {label} has no tensor of the right shape for {min(wrong)}. Take the config "
            "and the weights from one version, or use data without images."
        )
    return model.eval().requires_grad_(False)


def _vision_config(config: Mapping[str, Any]) -> Any:
    """The wrapper around a language model of one tiny layer, which is never run."""
    stand_in = {
        "model_type": "nemotron_h",
        "hidden_size": text_setting(config, "hidden_size"),
        "hybrid_override_pattern": "-",
        "intermediate_size": 1,
        "vocab_size": 8,
        # With draft layers, the tower ends in one more norm.
        "num_nextn_predict_layers": text_setting(config, "num_nextn_predict_layers") or 0,
    }
    dropped = ("llm_config", "text_config", "sound_config", "audio_config", "auto_map", "model_type")
    fields = {key: value for key, value in config.items() if key not in (*dropped, "quantization_config")}
    fields["vision_config"] = {**config["vision_config"], "model_type": "radio"}
    return transformers.NemotronH_Omni_Reasoning_V3_Config(text_config=stand_in, **fields)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would report the stand-in's weights as missing, and warn about its own old names."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
