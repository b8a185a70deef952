version: 1
description: W4A4 MLPs, experts and attention outputs, and an FP8 KV cache, as in NVIDIA's DeepSeek V3.1 and V3.2
rules:
  - component: [mlp, experts, shared_experts]
    format: nvfp4-w4a4
  - component: attention
    match: "*.o_proj"
    format: nvfp4-w4a4
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
