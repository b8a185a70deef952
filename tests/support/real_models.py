"""The trained model that tests download. Its commit is pinned, because tests hold figures of its weights."""

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
