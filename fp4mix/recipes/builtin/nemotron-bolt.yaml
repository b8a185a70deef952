version: 1
description: NVFP4 experts, FP8 Mamba projections and KV cache, as in the published Nemotron 3.5 Bolt checkpoint
rules:
  # Routed and shared experts, or the plain MLPs of a dense Nemotron-H: NVFP4 weights, BF16 activations.
  - component: [experts, shared_experts, mlp]
    format: nvfp4-w4a16
  # Mamba-2 projections: FP8 weights, and FP8 activations with one calibrated scale.
  - component: mamba
    match: ["*.in_proj", "*.out_proj"]
    format: fp8
  # The rest stays as it is: attention, latent projections, router, conv1d, SSM parameters, norms,
  # embeddings, lm_head, draft layers, vision tower and projector.
kv_cache: fp8
rounding: gptq
calibration: {data: builtin, samples: 128, seq_len: 512}
