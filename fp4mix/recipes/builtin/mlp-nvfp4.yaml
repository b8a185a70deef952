version: 1
description: NVFP4 weights for MLPs and experts; the rest and the KV cache as they were
rules:
  - component: [mlp, experts, shared_experts]
    format: nvfp4-w4a16
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
