version: 1
description: W4A4 routed experts and dense MLPs, and an FP8 KV cache, as in NVIDIA's GLM-5.3 Flash
rules:
  - component: [mlp, experts]
    format: nvfp4-w4a4
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
