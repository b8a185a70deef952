version: 1
description: NVFP4 weights for the MLPs and the attention projections
rules:
  - component: [mlp, attention]
    format: nvfp4-w4a16
