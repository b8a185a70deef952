# Two variants of SmolLM2 from one calibration pass: fp4mix batch examples/smollm2.yaml
# The few samples and the short text keep it quick. For real work, remove `samples` and set `eval: true`.
defaults:
  samples: 16
  eval: {text: ../LICENSE, chunks: 4}
jobs:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
    recipe: [mlp-nvfp4, all-nvfp4.yaml]
    output: out/smollm2-{recipe}
    # upload: YOUR_NAME/{model}-{recipe}
    # max_kld: 0.1
