version: 1
description: As nemotron-bolt, plus lm_head in NVFP4, as in the published Nemotron 3.5 Lightning checkpoint
rules:
  - component: [experts, shared_experts, mlp]
    format: nvfp4-w4a16
  - component: lm_head
    format: nvfp4-w4a16
  - component: mamba
    match: ["*.in_proj", "*.out_proj"]
    format: fp8
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
