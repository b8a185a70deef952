version: 1
description: NVFP4 weights for MLPs, experts and head; FP8 attention of both kinds and KV cache, as in NVIDIA's Qwen3.6
rules:
  # A head that is tied to the embeddings stays as it is.
  - component: [mlp, experts, shared_experts, lm_head]
    format: nvfp4-w4a16
  - component: attention
    format: fp8
  # The small in_proj_a and in_proj_b, which set the state's decay and update, stay as they are.
  - component: linear_attention
    match: ["*.in_proj_qkv", "*.in_proj_z", "*.out_proj"]
    format: fp8
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
