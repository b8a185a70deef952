"""Where the forward pass runs, and how much of it at once."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

import torch

from fp4mix.errors import InputError
from fp4mix.network.limits import CPU_ACTIVATION_BYTES, cpu_batch_tokens
from fp4mix.network.pool import Room

_GPU_ACTIVATION_SHARE = 0.4


def choose_device(name: str) -> torch.device:
    """From auto, cpu or cuda. Under a launcher each process takes its own GPU."""
    available = torch.cuda.is_available()
    if name == "cuda" and not available:
        raise InputError("torch finds no CUDA device. Pass --device cpu, or install a CUDA build of torch.")
    if name == "cpu" or not available:
        return torch.device("cpu")
    if not find_spec("triton"):
        raise InputError("The GPU kernels need Triton. Run `pip install triton`, or pass --device cpu.")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def make_room(device: torch.device, folder: Path) -> Room:
    if device.type == "cuda":
        return Room(device, int(torch.cuda.mem_get_info(device)[0] * _GPU_ACTIVATION_SHARE), folder)
    return Room(device, CPU_ACTIVATION_BYTES, folder)


def tokens_per_batch(device: torch.device, width: int) -> int:
    return 16384 if device.type == "cuda" else cpu_batch_tokens(width)
