"""Reads and decodes checkpoints from the formats' definitions, sharing no code with fp4mix."""

import json
import re
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F16": np.float16,
    "F32": np.float32,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
SCALES = (".weight_scale", ".weight_scale_inv", ".weight_scale_2", ".input_scale", ".k_scale", ".v_scale")
STACKED_INPUT = re.compile(r"(.*)\.(?:input_linear\.weight|experts\.gate_up_proj)")
STACKED_OUTPUT = re.compile(r"(.*)\.(?:output_linear\.weight|experts\.down_proj)")
ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


def read_file(path):
    data = Path(path).read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header, body = json.loads(data[8 : 8 + length]), memoryview(data)[8 + length :]
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(body[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]]).reshape(
            entry["shape"]
        )
        for name, entry in header.items()
    }


def read_tensors(folder):
    """Every stored tensor, read-only and in its stored dtype."""
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: array for path in files for name, array in read_file(path).items()}


def decode_weight(name, stored):
    weight, scale = stored[name], stored.get(name + "_scale", stored.get(name + "_scale_inv"))
    if scale is None:
        return weight if weight.dtype.kind in "iu" else weight.astype(np.float32)
    scale = scale.astype(np.float32)
    if weight.dtype != np.uint8 and scale.ndim > 1:
        spread = np.kron(scale.reshape(len(scale), -1), np.ones((128, 128), np.float32))
        return weight.astype(np.float32) * spread[: weight.shape[0], : weight.shape[1]]
    if weight.dtype != np.uint8:
        return weight.astype(np.float32) * scale.reshape(-1, 1)
    values = E2M1[np.stack([weight & 15, weight >> 4], axis=-1)].reshape(len(weight), -1, 16)
    return (values * (scale * stored[name + "_scale_2"])[..., None]).reshape(len(weight), -1)


def decode(folder, source=None):
    """The weights in F32 by name, without scales. With `source`, split experts are stacked as it has them."""
    stored = read_tensors(folder)
    weights = {name: decode_weight(name, stored) for name in stored if not name.endswith(SCALES)}
    return weights if source is None else stacked_like(read_tensors(source), weights)


def stacked_like(source, weights):
    """`weights` under the names of the tensors `source`. A stack that only fits turned is turned."""
    stacked = stack_experts(split_experts(weights))
    renames = {"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}

    def find(name):
        if name in weights:
            return weights[name]
        stack = stacked[re.sub("|".join(renames), lambda match: renames[match[0]], name)]
        return stack if stack.shape == source[name].shape else stack.swapaxes(1, 2).copy()

    return {name: find(name) for name in source}


def split_experts(weights):
    """3-D expert tensors as one matrix an expert and projection."""
    result = {}
    for name, value in weights.items():
        if match := STACKED_INPUT.fullmatch(name):
            half = value.shape[1] // 2
            parts = {"gate_proj": value[:, :half], "up_proj": value[:, half:]}
        elif match := STACKED_OUTPUT.fullmatch(name):
            parts = {"down_proj": value}
        else:
            result[name] = value
            continue
        for projection, experts in parts.items():
            for index, matrix in enumerate(experts):
                result[f"{match[1]}.experts.{index}.{projection}.weight"] = matrix
    return result


def stack_experts(weights):
    """Per-expert matrices as transformers' 3-D parameters."""
    result, stacks = {}, {}
    for name, value in weights.items():
        if match := ONE_EXPERT.fullmatch(name):
            stacks.setdefault(f"{match[1]}.{match[3]}", {})[int(match[2])] = value
        else:
            result[name] = value
    for name, experts in stacks.items():
        result[name] = np.stack([experts[index] for index in range(len(experts))])
    for name in [name for name in stacks if name.endswith(".gate_proj")]:
        block = name.removesuffix("gate_proj")
        result[block + "gate_up_proj"] = np.concatenate([result.pop(name), result.pop(block + "up_proj")], 1)
    return result
