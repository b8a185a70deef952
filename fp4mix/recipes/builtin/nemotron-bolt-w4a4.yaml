version: 1
description: For Blackwell. Routed experts in W4A4, the rest as in the published Nemotron 3 Super and Ultra checkpoints
rules:
  # Routed experts, or the plain MLPs of a dense Nemotron-H: NVFP4 weights and activations.
  - component: [experts, mlp]
    format: nvfp4-w4a4
  # Every token meets the shared experts, so they get 8 bits.
  - component: shared_experts
    format: fp8
    optional: true
  - component: mamba
    match: ["*.in_proj", "*.out_proj"]
    format: fp8
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
