version: 1
target: gguf
description: 6.5-bit ROCmFPX with 8 bits at both ends of the model, for the ROCmFPX fork of llama.cpp
# The Hub lists a file as 6-bit only if its name has Q6_K.
gguf: {label: Q6_K_ROCMFPX, file_type: 110}
rules:
  - match: ["*.attn_q", "*.attn_k", "*.attn_v", "*.attn_qkv", "*.attn_kv_b", "*.attn_output"]
    layers: i < n // 16
    format: q8_0_rocmfpx
    optional: true
  - match: "*.ffn_down*"
    layers: i < n // 16 or i >= 7 * n // 8
    format: q8_0_rocmfpx
    optional: true
  - {match: "*", format: q6_0_rocmfpx}
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
