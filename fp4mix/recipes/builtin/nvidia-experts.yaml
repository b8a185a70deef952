version: 1
description: W4A4 routed experts and an FP8 KV cache, as in NVIDIA's Qwen3.5, Gemma 4 MoE, GLM-5.2 and MiniMax M2.7
rules:
  - component: experts
    format: nvfp4-w4a4
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
