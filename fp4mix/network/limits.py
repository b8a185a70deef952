"""Bounds on calibration's memory, which the plan reads without importing torch."""

# On a CPU the system's file cache serves what spills, so a larger share would gain little.
CPU_ACTIVATION_BYTES = 3 << 29
# Sensitivities come from the first samples, up to this many tokens: each layer's input is kept for them.
MEASURED_TOKENS = 8192
# An expert takes its tokens this many at a time.
EXPERT_TOKENS = 4096


def cpu_batch_tokens(width: int) -> int:
    """Narrow matrices need more rows to keep the cores busy, and leave the memory for them."""
    return 2048 if width < 1024 else 1024
