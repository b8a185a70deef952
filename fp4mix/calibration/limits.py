"""Bounds on calibration's memory, which the plan reads without importing torch."""

# On a CPU the system's file cache serves what spills, so a larger share would gain little.
CPU_ACTIVATION_BYTES = 3 << 29
# Sensitivities come from the first samples, up to this many tokens: each layer's input is kept for them.
MEASURED_TOKENS = 8192
