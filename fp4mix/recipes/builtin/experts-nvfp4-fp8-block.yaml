version: 1
description: For a block-FP8 source. NVFP4 weights for routed experts; other matrices keep their codes and scales
rules:
  - component: experts
    format: nvfp4-w4a16
  # FP8 releases leave these in BF16: they are narrower than a block.
  - match: ["*.in_proj_a", "*.in_proj_b", "*.in_proj_ba"]
    format: bf16
    optional: true
  - component: [attention, linear_attention, mlp, shared_experts, draft]
    format: fp8-block
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
