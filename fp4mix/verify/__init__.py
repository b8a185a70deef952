"""What `verify` checks in a checkpoint for vLLM. Nothing here imports torch."""
