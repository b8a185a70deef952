version: 1
description: NVFP4 weights and activations for MLPs and experts, for Blackwell's FP4 tensor cores
rules:
  - component: [mlp, experts, shared_experts]
    format: nvfp4-w4a4
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
