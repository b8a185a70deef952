version: 1
target: gguf
description: NVFP4 layers with Q6_K embeddings and head, for stock llama.cpp
gguf: {label: NVFP4, file_type: 39}
rules:
  - {match: [token_embd, per_layer_token_embd, output], format: q6_k, optional: true}
  # Small matrices of Gemma 4 that llama.cpp gives no scale tensor.
  - {match: ["*.inp_gate", "*.proj"], format: q8_0, optional: true}
  - {match: "*", format: ggml-nvfp4}
rounding: gptq
calibration: {data: builtin, samples: 64, seq_len: 512}
