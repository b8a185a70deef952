"""A tiny seeded model of every causal-LM and image-text class that transformers and vLLM both have."""

import copy
import re
from pathlib import Path

import numpy as np

from tests.support.shrinking import shrink
from tests.support.tiny_models import random_tensor
from tests.support.tiny_tokenizer import write_tokenizer
from tests.support.zoo_overrides import OVERRIDES

# One model type a class.
CLASSES = tuple(
    """
    afmoe apertus arcee aria axk1 beam blip-2 bloom cohere cohere2 cohere2_moe cohere2_vision cohere_compass
    cosmos3_edge cwm deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffusion_gemma dory dots3_note_text
    emu3 ernie4_5 ernie4_5_moe ernie4_5_vl_moe exaone4 exaone4_5 exaone_moe falcon falcon_h1 flex_olmo flint
    gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text gemma4 gemma4_text gemma4_unified glm glm4 glm4_moe
    glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa glm_ocr gpt2 gpt_bigcode gpt_neox gpt_oss gptj
    granite granite4_vision granite_docling granite_swa granitemoe granitemoe_swa granitemoehybrid
    granitemoeshared hrm_text hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hy_v3 hy_v4 hy_v4_vl hyperclovax
    idefics3 inkling2 inkling2_loop inkling_mm_model inkling_text internvl jais2 kimi_linear kolibri1 laguna
    lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl llama llama4 llama4_text llava llava_next llava_next_video
    llava_onevision longcat_flash mamba2 mellum mimo_v2_flash minicpm3 minicpm_ocr minicpmv4_6 minicpmv4_7
    minimax_m2 minimax_m3_vl ministral3 mistral mistral3 mixtral modernbert-decoder molmo2
    moss_transcribe_diarize muse_glimmer muse_spark nemotron nemotron_h nemotron_h_omni olmo olmo2 olmo3
    olmo_hybrid olmoe opt paddleocr_vl paligemma phi phi3 qianfan_ocr qwen2 qwen2_5_omni_thinker qwen2_5_vl
    qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
    qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe qwen4_exp qwen4_exp_text seed_oss smollm3 smolvlm stablelm
    starcoder2 step3p7 vaultgemma youtu zamba2 zaya
    """.split()  # noqa: SIM905
)
UNBUILDABLE = {
    "blip-2": "Its forward pass needs an image.",
    "gemma3n": "Its vision tower needs timm.",
}


def class_names():
    """By model type, in the installed transformers. A type with a tower means the class that has it."""
    from transformers.models.auto import modeling_auto as auto

    return auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def model_class(model_type):
    import transformers

    return getattr(transformers, class_names()[model_type])


def tiny_config(name, overrides=None):
    """`overrides` are like those of OVERRIDES, and come after them."""
    from transformers import AutoConfig

    default = AutoConfig.for_model(name)
    settings = shrink(default.to_dict())
    text = settings.get("text_config") or settings.get("llm_config") or settings
    for path, value in (OVERRIDES.get(name, {}) | (overrides or {})).items():
        *parents, key = path.split(".")
        part = settings if path.startswith(".") else text
        for parent in filter(None, parents):
            part = part[parent]
        part[key] = copy.deepcopy(value)
    return type(default).from_dict(settings | {"architectures": [model_class(name).__name__]})


def random_model(config):
    """In BF16, with values that depend on each tensor's name alone."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # For the buffers that a class draws itself.
        model = model_class(config.model_type)._from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if (values := lively_values(model, name, tensor)) is not None:
            tensor.copy_(torch.as_tensor(values).reshape(tensor.shape).bfloat16())
    return model


def lively_values(model, name, initial):
    """None for a constant that the class works out itself."""
    if name.endswith("tid2eid"):  # DeepSeek V4's table of each token's experts.
        experts = np.tile(np.arange(model.config.n_routed_experts), (len(initial), 1))
        return np.random.default_rng(0).permuted(experts, axis=1)[:, : initial.shape[1]]
    if not initial.is_floating_point() or name.endswith(("inv_freq", ".eps")):
        return None
    if name.endswith("balancing_biases"):  # Zaya adds them to probabilities, and loading resets the last.
        return np.append(random_tensor(f"{name}.bias", (len(initial) - 1,), 0) / 10, -1)
    if name.endswith("e_score_correction_bias"):
        return random_tensor(f"{name}.bias", initial.shape, 0)  # Around 0, so that BF16 can hold it.
    if not re.search(r"norm\w*\.weight$", name):
        return random_tensor(name, initial.shape or (1,), 0)
    gains = random_tensor(name.replace(".", " "), (initial.numel(),), 0)
    attention, found, _ = re.sub(r"\.k_norm\.", ".q_norm.", name).partition(".q_norm.")
    if found and getattr(model.get_submodule(attention), "scaling", None) == 1:
        gains *= 0.4  # Nothing else scales these scores.
    return gains if initial.any() else gains - 1  # A norm that starts at 0 adds the 1 itself.


def build(name, folder):
    """Write the checkpoint of one of CLASSES and return its folder."""
    folder = Path(folder)
    random_model(tiny_config(name)).save_pretrained(folder)
    if name == "dory":
        store_branches_as_layers(folder / "model.safetensors")
    write_tokenizer(folder, reasoning=False)
    return folder


def store_branches_as_layers(path):
    """As Dory is released and its config says, which `save_pretrained` does not restore."""
    from safetensors.torch import load_file, save_file

    places = {"self_attn": (0, "mixer"), "lambda_1": (0, "attn_alpha")}
    places |= {"mlp": (1, "mixer"), "lambda_2": (1, "mlp_alpha")}

    def move(match):
        offset, name = places[match[2]]
        return f"layers.{2 * int(match[1]) + offset}.{name}"

    tensors = {re.sub(r"layers\.(\d+)\.(\w+)", move, name): each for name, each in load_file(path).items()}
    save_file(
        {name: each.clone() for name, each in tensors.items()}, path.with_suffix(".new"), {"format": "pt"}
    )
    path.with_suffix(".new").replace(path)


def load(folder, **options):
    """The whole model in F32, on the plainest code paths."""
    import torch
    from transformers import AutoConfig

    return model_class(AutoConfig.from_pretrained(folder).model_type).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", **options
    )
