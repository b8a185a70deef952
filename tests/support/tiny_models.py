"""Seeded tiny source checkpoints in each family's real on-disk layout, and plain models to judge by."""

import copy
import json
import re
import shutil
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.support import bolt_headers, layouts, tiny_configs
from tests.support.decode import decode, split_experts, stack_experts
from tests.support.tiny_tokenizer import END_OF_TURN, write_tokenizer

KINDS = (*tiny_configs.DECODERS, "gemma4", "nemotron_h", "bolt")
BOLT_CODE = Path(__file__).parent / "bolt_code"
STORAGE = {"BF16": ml_dtypes.bfloat16, "F32": np.float32, "I64": np.int64}


def build(kind, folder, *, seed=0, shards=None, edit=None, **overrides):
    """Write a checkpoint of one of KINDS and return its folder.

    `overrides` are keys of the text model's config, such as `tie_word_embeddings=True`, or options of
    `describe`. `edit(tensors)` may change, add or remove arrays (F32 here, BF16 on disk unless the layout
    says otherwise) before they are written.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config, layout = describe(kind, **overrides)
    tensors = {name: random_tensor(name, shape, seed) for name, (_, shape) in layout.items()}
    if edit:
        edit(tensors)
        layout = {name: (layout.get(name, ("BF16",))[0], array.shape) for name, array in tensors.items()}
    bolt_headers.write_shards(
        folder,
        layout,
        shards or (3 if kind == "bolt" else 1),
        lambda name: tensors[name].astype(STORAGE[layout[name][0]]).tobytes(),
    )
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"bos_token_id": 1, "eos_token_id": END_OF_TURN})
    write_tokenizer(folder, reasoning=kind in ("nemotron_h", "bolt"))
    (folder / "README.md").write_text(f"---\nlicense: apache-2.0\n---\n\n# Tiny {kind}\n\nRandom weights.\n")
    (folder / "LICENSE").write_text("Apache License, Version 2.0\n")
    if kind == "bolt":
        write_bolt_side_files(folder, config)
    return folder


def describe(kind, *, stacked=False, mtp=False, servable_tower=False, **overrides):
    """The config and the tensors' layout.

    `stacked` stores Qwen's experts as 3-D tensors, `mtp` adds Nemotron's draft layers, and `servable_tower`
    gives Bolt the smallest vision tower that vLLM can build (43 MB).
    """
    if kind == "bolt":
        config = tiny_configs.bolt(overrides, mtp, servable_tower)
        return config, layouts.bolt(config)
    if kind == "nemotron_h":
        config = tiny_configs.nemotron_h(overrides, mtp)
        return config, layouts.nemotron_h(config)
    if kind == "gemma4":
        config = tiny_configs.gemma4(overrides)
        return config, layouts.gemma4(config)
    config = tiny_configs.decoder(kind, overrides)
    return config, layouts.decoder(config, stacked)


def random_tensor(name, shape, seed):
    """Values that depend on the name and seed alone, sized so that every layer moves the logits."""
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    noise = random.standard_normal(shape, dtype=np.float32)
    if name.endswith("summary_idxs"):
        return np.arange(shape[0])
    if name.endswith("e_score_correction_bias"):
        return 40 + 0.02 * noise  # Like Bolt's: rounded to BF16, these would choose other experts.
    if name.endswith(("_min", "_max")):
        return np.full(shape, 30.0 if name.endswith("_max") else -30.0, np.float32)
    if name.endswith("A_log"):
        return 0.5 * noise
    if name.endswith("dt_bias"):
        return 0.5 * noise - 2
    if name.endswith("bias"):
        return 0.1 * noise
    if re.search(r"language_model\.layers\.\d+\.self_attn\.[qk]_norm", name):
        return 0.4 + 0.04 * noise  # Gemma 4 leaves the scaling of attention scores to these.
    if len(shape) == 1 or name.endswith("norm_std"):
        return 1 + 0.1 * noise
    if name.endswith("embeddings.weight"):
        return noise
    # Uneven columns and gains, so that importance matters and no two tensors share a scale.
    columns = np.exp(0.3 * random.standard_normal(shape[-1], dtype=np.float32))
    return noise * columns * np.float32(random.uniform(0.6, 1.1) / np.sqrt(shape[-1]))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_bolt_side_files(folder, config):
    for path in BOLT_CODE.glob("*.py"):
        shutil.copyfile(path, folder / path.name)
    processor = {"processor_class": config["processor_class"]}
    images = {key: config[key] for key in ("norm_mean", "norm_std", "patch_size", "downsample_ratio")}
    patches = {key: config["vision_config"][key] for key in ("min_num_patches", "max_num_patches")}
    write_json(folder / "processor_config.json", processor)
    write_json(folder / "preprocessor_config.json", processor | images | patches)


def reference_model(folder, weights=None):
    """A whole transformers model in F32 with the checkpoint's weights; for Bolt, its language model.

    `weights` (arrays or tensors by on-disk name, such as `decode(export)`) replace those in `folder`.
    """
    import torch

    config = json.loads((Path(folder) / "config.json").read_text())
    tensors = split_experts(decode(folder)) | split_experts(weights or {})
    state = stack_experts({transformers_name(name, config): value for name, value in tensors.items()})
    model = empty_model(config)
    expected = model.state_dict()
    if "lm_head.weight" not in state:
        state["lm_head.weight"] = next(state[name] for name in state if name.endswith("embed_tokens.weight"))
    model.load_state_dict({name: torch.from_numpy(np.array(state[name])) for name in expected}, assign=True)
    return model.eval().requires_grad_(False)


def transformers_name(name, config):
    name = re.sub(r"^backbone\.", "model.", name.removeprefix("language_model."))
    if config["model_type"] == "mixtral":
        renames = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
        return ".".join(renames.get(part, part) for part in name.split("."))
    return name.replace("router.layer.", "router.")


def empty_model(config):
    import torch
    import transformers
    from transformers.initialization import no_init_weights

    plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    settings = copy.deepcopy(config.get("llm_config", config))
    kind, blocks = settings.pop("model_type"), settings.pop("block_configs", [])
    if blocks:
        kind = "nemotron_h"
        for key in ("num_local_experts", "time_step_limit", "layers_block_type", "auto_map"):
            settings.pop(key, None)
        letters = {name: letter for letter, name in layouts.LAYER_KINDS.items()}
        settings["hybrid_override_pattern"] = "".join(letters[block["block_type"]] for block in blocks)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **settings), **plain
        )
        # transformers ignores `block_configs`, so each block is rebuilt with a config of its own.
        for index, block in enumerate(blocks):
            own = copy.deepcopy(model.config)
            own.update({key: value for key, value in block.items() if key != "block_type"})
            model.model.layers[index] = type(model.model.layers[index])(own, index)
    return model
