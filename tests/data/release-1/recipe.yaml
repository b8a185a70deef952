version: 1
description: Every format for vLLM, in a tiny Nemotron-H with random weights
rules:
  - match: "*mtp.*"
    format: keep
    optional: true
  - component: experts
    format: nvfp4-w4a16
  - component: shared_experts
    layers: 1
    format: nvfp4-w4a4
  - match: ["*.mixer.in_proj", "*.mixer.out_proj"]
    format: fp8
  - component: attention
    format: fp8-dynamic
kv_cache: fp8
rounding: gptq
reasoning_parser: none
calibration: {data: builtin, samples: 8, seq_len: 128}
