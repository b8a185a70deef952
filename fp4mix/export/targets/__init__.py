"""The kinds of output: a checkpoint for vLLM, one fitted to a size, and a GGUF file."""
