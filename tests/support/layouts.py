"""Tensor names, dtypes and shapes as each family's published checkpoints store them, from a config."""

LAYER_KINDS = {"M": "mamba", "E": "moe", "*": "attention", "-": "mlp"}


def bf16(prefix, shapes):
    return {prefix + name: ("BF16", tuple(shape)) for name, shape in shapes.items()}


def mlp(prefix, outer, inner, names=("gate_proj", "up_proj", "down_proj")):
    *inputs, output = names
    shapes = {f"{name}.weight": (inner, outer) for name in inputs}
    return bf16(prefix, shapes | {f"{output}.weight": (outer, inner)})


def attention(prefix, config, head_dim=None):
    hidden, head_dim = config["hidden_size"], head_dim or config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {
        "q_proj.weight": (queries, hidden),
        "k_proj.weight": (keys, hidden),
        "v_proj.weight": (keys, hidden),
        "o_proj.weight": (hidden, queries),
    }
    if config["model_type"] in ("qwen2", "qwen2_moe"):
        shapes |= {"q_proj.bias": (queries,), "k_proj.bias": (keys,), "v_proj.bias": (keys,)}
    if config["model_type"].startswith(("qwen3", "gemma4")):
        shapes |= {"q_norm.weight": (head_dim,), "k_norm.weight": (head_dim,)}
    return bf16(prefix, shapes)


def feed_forward(layer, config, stacked):
    kind, hidden = config["model_type"], config["hidden_size"]
    count = config.get("num_local_experts") or config.get("num_experts")
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    if not count:
        return mlp(layer + "mlp.", hidden, width)
    fused_in, fused_out = (count, 2 * width, hidden), (count, hidden, width)
    if kind == "granitemoe":
        shapes = {"input_linear.weight": fused_in, "output_linear.weight": fused_out}
        return bf16(layer + "block_sparse_moe.", shapes | {"router.layer.weight": (count, hidden)})
    block = layer + ("block_sparse_moe." if kind == "mixtral" else "mlp.")
    tensors = bf16(block, {"gate.weight": (count, hidden)})
    if stacked:
        tensors |= bf16(block, {"experts.gate_up_proj": fused_in, "experts.down_proj": fused_out})
    else:
        names = ("w1", "w3", "w2") if kind == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        for expert in range(count):
            tensors |= mlp(f"{block}experts.{expert}.", hidden, width, names)
    if kind == "qwen2_moe":
        tensors |= mlp(block + "shared_expert.", hidden, config["shared_expert_intermediate_size"])
        tensors |= bf16(block, {"shared_expert_gate.weight": (1, hidden)})
    return tensors


def decoder(config, stacked=False):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    tensors = bf16("model.", {"embed_tokens.weight": (vocabulary, hidden)})
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}."
        tensors |= bf16(layer, {f"{at}_layernorm.weight": (hidden,) for at in ("input", "post_attention")})
        tensors |= attention(layer + "self_attn.", config) | feed_forward(layer, config, stacked)
    tensors |= bf16("model.", {"norm.weight": (hidden,)})
    if not config["tie_word_embeddings"]:
        tensors |= bf16("", {"lm_head.weight": (vocabulary, hidden)})
    return tensors


def gemma4_norms(layer, hidden):
    places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    return bf16(layer, {f"{place}_layernorm.weight": (hidden,) for place in places})


def gemma4_vision(config, text_hidden):
    hidden, tower = config["hidden_size"], "model.vision_tower."
    tensors = bf16(
        "model.",
        {
            "vision_tower.patch_embedder.position_embedding_table": (
                2,
                config["position_embedding_size"],
                hidden,
            ),
            "vision_tower.patch_embedder.input_proj.weight": (hidden, 3 * config["patch_size"] ** 2),
            "embed_vision.embedding_projection.weight": (text_hidden, hidden),
        },
    )
    for index in range(config["num_hidden_layers"]):
        layer = f"{tower}encoder.layers.{index}."
        tensors |= gemma4_norms(layer, hidden)
        inner = attention(layer + "self_attn.", config) | mlp(
            layer + "mlp.", hidden, config["intermediate_size"]
        )
        for name, (_, shape) in inner.items():
            if len(shape) == 1:
                tensors |= bf16("", {name: shape})
                continue
            limits = dict.fromkeys(("input_min", "input_max", "output_min", "output_max"), ())
            tensors |= bf16(name.removesuffix("weight"), {"linear.weight": shape, **limits})
    return tensors


def gemma4(wrapper):
    """Like the published files, this keeps K and V tensors for the layers that share another's cache."""
    config, root = wrapper["text_config"], "model.language_model."
    hidden, depth = config["hidden_size"], config["num_hidden_layers"]
    per_layer = config["hidden_size_per_layer_input"]
    tensors = bf16(
        root,
        {
            "embed_tokens.weight": (config["vocab_size"], hidden),
            "embed_tokens_per_layer.weight": (config["vocab_size_per_layer_input"], depth * per_layer),
            "per_layer_model_projection.weight": (depth * per_layer, hidden),
            "per_layer_projection_norm.weight": (per_layer,),
            "norm.weight": (hidden,),
        },
    )
    for index, kind in enumerate(config["layer_types"]):
        layer = f"{root}layers.{index}."
        head_dim = config["global_head_dim" if kind == "full_attention" else "head_dim"]
        tensors |= gemma4_norms(layer, hidden) | attention(layer + "self_attn.", config, head_dim)
        if kind == "full_attention" and config.get("attention_k_eq_v"):
            del tensors[layer + "self_attn.v_proj.weight"]
        tensors |= mlp(layer + "mlp.", hidden, config["intermediate_size"])
        tensors |= bf16(
            layer,
            {
                "layer_scalar": (1,),
                "per_layer_input_gate.weight": (per_layer, hidden),
                "per_layer_projection.weight": (hidden, per_layer),
                "post_per_layer_input_norm.weight": (hidden,),
            },
        )
    return tensors | gemma4_vision(wrapper["vision_config"], hidden)


def mamba(mixer, config):
    hidden, heads = config["hidden_size"], config["mamba_num_heads"]
    inner = heads * config["mamba_head_dim"]
    convolved = inner + 2 * config["n_groups"] * config["ssm_state_size"]
    shapes = {
        "A_log": (heads,),
        "D": (heads,),
        "dt_bias": (heads,),
        "conv1d.weight": (convolved, 1, config["conv_kernel"]),
        "conv1d.bias": (convolved,),
        "in_proj.weight": (inner + convolved + heads, hidden),
        "norm.weight": (inner,),
        "out_proj.weight": (hidden, inner),
    }
    return bf16(mixer, shapes)


def nemotron_moe(mixer, config):
    hidden, latent, count = config["hidden_size"], config.get("moe_latent_size"), config["n_routed_experts"]
    ungated = ("up_proj", "down_proj")
    tensors = bf16(mixer, {"gate.weight": (count, hidden)})
    tensors[mixer + "gate.e_score_correction_bias"] = ("F32", (count,))
    if latent:
        tensors |= mlp(mixer, hidden, latent, ("fc1_latent_proj", "fc2_latent_proj"))
    tensors |= mlp(mixer + "shared_experts.", hidden, config["moe_shared_expert_intermediate_size"], ungated)
    for expert in range(count):
        tensors |= mlp(
            f"{mixer}experts.{expert}.", latent or hidden, config["moe_intermediate_size"], ungated
        )
    return tensors


def nemotron_block(layer, config, block):
    config, mixer = config | block, layer + "mixer."
    tensors = bf16(layer, {"norm.weight": (config["hidden_size"],)})
    if block["block_type"] == "mlp":
        sizes = config["hidden_size"], config["intermediate_size"]
        return tensors | mlp(mixer, *sizes, ("up_proj", "down_proj"))
    mixers = {"mamba": mamba, "moe": nemotron_moe, "attention": attention}
    return tensors | mixers[block["block_type"]](mixer, config)


def pattern_blocks(pattern):
    return [{"block_type": LAYER_KINDS[letter]} for letter in pattern]


def nemotron_mtp(root, config):
    hidden = config["hidden_size"]
    blocks = config.get("mtp_block_configs") or pattern_blocks(config["mtp_hybrid_override_pattern"])
    tensors = bf16(
        root + "mtp.layers.",
        {
            "0.enorm.weight": (hidden,),
            "0.hnorm.weight": (hidden,),
            "0.eh_proj.weight": (hidden, 2 * hidden),
            f"{len(blocks) - 1}.final_layernorm.weight": (hidden,),
        },
    )
    for index, block in enumerate(blocks):
        tensors |= nemotron_block(f"{root}mtp.layers.{index}.", config, block)
    return tensors


def nemotron_h(config, root=""):
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    tensors = bf16(root, {"backbone.embeddings.weight": (vocabulary, hidden)})
    blocks = config.get("block_configs") or pattern_blocks(config["hybrid_override_pattern"])
    for index, block in enumerate(blocks):
        tensors |= nemotron_block(f"{root}backbone.layers.{index}.", config, block)
    tensors |= bf16(root, {"backbone.norm_f.weight": (hidden,), "lm_head.weight": (vocabulary, hidden)})
    if config.get("num_nextn_predict_layers"):
        tensors |= nemotron_mtp(root, config)
    return tensors


def radio(config):
    hidden, root = config["hidden_size"], "vision_model.radio_model."
    patch, inner = 3 * config["patch_size"] ** 2, int(hidden * config["mlp_ratio"])
    tensors = bf16(
        root + "model.patch_generator.",
        {
            "cls_token.token": (config["num_cls_tokens"] + config["num_registers"], hidden),
            "embedder.weight": (hidden, patch),
            "video_embedder.weight": (hidden, patch * config["video_temporal_patch_size"]),
            "pos_embed": (1, (config["max_img_size"] // config["patch_size"]) ** 2, hidden),
        },
    )
    weights = {
        "norm1": (hidden,),
        "norm2": (hidden,),
        "attn.qkv": (3 * hidden, hidden),
        "attn.proj": (hidden, hidden),
        "mlp.fc1": (inner, hidden),
        "mlp.fc2": (hidden, inner),
    }
    for index in range(config["num_hidden_layers"]):
        for name, shape in weights.items():
            tensors |= bf16(f"{root}model.blocks.{index}.{name}.", {"weight": shape, "bias": shape[:1]})
    for statistic in ("mean", "std"):
        tensors[f"{root}input_conditioner.norm_{statistic}"] = ("F32", (3, 1, 1))
    tensors["vision_model.summary_idxs"] = ("I64", (len(config["summary_idxs"]),))
    return tensors


def bolt(wrapper):
    shuffled = int(wrapper["vit_hidden_size"] / wrapper["downsample_ratio"] ** 2)
    inner = wrapper["projector_hidden_size"]
    projector = {
        "0.weight": (shuffled,),
        "1.weight": (inner, shuffled),
        "3.weight": (wrapper["llm_config"]["hidden_size"], inner),
    }
    language = nemotron_h(wrapper["llm_config"], "language_model.")
    return language | radio(wrapper["vision_config"]) | bf16("mlp1.", projector)
