version: 1
target: gguf
description: 3.5-bit ROCmFPX with K-quants where it matters most, for the ROCmFPX fork of llama.cpp
gguf: {label: Q3_0_ROCMFPX, file_type: 112}
rules:
  - {match: [token_embd, per_layer_token_embd, output], format: q4_0_rocmfp4_fast, optional: true}
  - match: &keys_and_values ["*.attn_k", "*.attn_v", "*.attn_qkv", "*.attn_kv_b"]
    layers: i < n // 2
    format: q5_k
    optional: true
  - {match: *keys_and_values, format: q4_k, optional: true}
  - {match: ["*.attn_q", "*.attn_output"], format: q5_k, optional: true}
  - match: "*.ffn_down*"
    layers: i < n // 8 or i >= 2 * n // 3 or (i - n // 8) % 3 == 2
    format: q5_k
    optional: true
  - match: "*.ffn_gate*"
    layers: i < n // 8 or i >= 7 * n // 8 or (i - n // 8) % 3 == 2
    format: q6_0_rocmfpx
    optional: true
  - {match: "*", format: q3_0_rocmfpx}
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
