version: 1
target: gguf
description: 8.25-bit ROCmFPX throughout, for the ROCmFPX fork of llama.cpp
gguf: {label: Q8_0_ROCMFPX, file_type: 111}
rules:
  - {match: "*", format: q8_0_rocmfpx}
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
