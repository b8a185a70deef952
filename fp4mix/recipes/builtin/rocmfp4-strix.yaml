version: 1
target: gguf
description: ROCmFP4 with finer keys and values and Q6_K embeddings, for the ROCmFPX fork of llama.cpp
gguf: {label: Q4_0_ROCMFP4_STRIX, file_type: 105}
rules:
  - {match: [token_embd, per_layer_token_embd], format: q6_k, optional: true}
  - {match: ["*.attn_k", "*.attn_v", "*.attn_qkv", "*.attn_kv_b"], format: q4_0_rocmfp4, optional: true}
  - {match: "*", format: q4_0_rocmfp4_fast}
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
