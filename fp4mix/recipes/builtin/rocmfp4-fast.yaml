version: 1
target: gguf
description: 4.25-bit ROCmFP4 throughout, for the ROCmFPX fork of llama.cpp
gguf: {label: Q4_0_ROCMFP4_FAST, file_type: 103}
rules:
  - {match: "*", format: q4_0_rocmfp4_fast}
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
