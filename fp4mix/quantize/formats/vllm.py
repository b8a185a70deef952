"""The formats that vLLM serves, by their names in recipes. Importing them loads neither numba nor torch."""

from __future__ import annotations

from fp4mix.quantize.formats.fp8 import Fp8, Fp8Block, Fp8Dynamic
from fp4mix.quantize.formats.nvfp4 import Nvfp4, Nvfp4W4A4

VllmFormat = Nvfp4 | Fp8

VLLM_FORMATS: dict[str, VllmFormat] = {
    number_format.name: number_format
    for number_format in (Nvfp4(), Nvfp4W4A4(), Fp8(), Fp8Dynamic(), Fp8Block())
}
