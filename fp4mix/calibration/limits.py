"""Bounds on calibration's memory, which the plan reads without importing torch."""

# On a CPU the system's file cache serves what spills, so a larger share would gain little.
CPU_ACTIVATION_BYTES = 3 << 29
