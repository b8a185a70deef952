version: 1
description: W4A4 inner MLPs; FP8 outer MLPs, attention and KV cache, as in NVIDIA's Mistral Medium 3.5
rules:
  - component: mlp
    layers: i < 4 or i == n - 1
    format: fp8
  - component: mlp
    format: nvfp4-w4a4
  - component: attention
    format: fp8
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
