"""Damage a copy of a checkpoint so that nothing but its content gives it away."""

import json
import shutil
import struct

import numpy as np

from tests.support.decode import DTYPES, read_file
from tests.support.exports import edit_json

INDEX = "model.safetensors.index.json"
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def unhashed_copy(export, folder):
    """Without the manifest, whose hashes would show any change."""
    return shutil.copytree(export, folder / "copy", ignore=shutil.ignore_patterns("fp4mix-manifest.json"))


def write_shard(path, tensors):
    header, end = {}, 0
    for name, array in tensors.items():
        span = [end, end := end + array.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(a.tobytes() for a in tensors.values()))


def edit_tensors(folder, change):
    """`change(tensors)` edits the arrays in place. The shards and the index are rewritten to match."""
    shards = {path.name: read_file(path) for path in sorted(folder.glob("*.safetensors"))}
    tensors = {name: array.copy() for shard in shards.values() for name, array in shard.items()}
    homes = {name: file for file, shard in shards.items() for name in shard}
    change(tensors)
    homes = {name: homes.get(name, next(iter(shards))) for name in tensors}
    for file in shards:
        write_shard(folder / file, {name: array for name, array in tensors.items() if homes[name] == file})
    if (folder / INDEX).exists():
        size = sum(array.nbytes for array in tensors.values())
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": homes}))


def edit_configs(folder, change):
    """`change(fields)` edits both descriptions alike. It sees the exclusions under config.json's key."""

    def change_separate(document):
        fields = document["quantization"]
        fields["ignore"] = fields.pop("exclude_modules")
        change(fields)
        fields["exclude_modules"] = fields.pop("ignore")

    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))
    edit_json(folder / "hf_quant_config.json", change_separate)


def remove(*starts):
    def change(tensors):
        doomed = [name for name in tensors if name.startswith(starts)]
        assert doomed
        for name in doomed:
            del tensors[name]

    return change


def replace(name, make):
    def change(tensors):
        tensors[name] = np.asarray(make(tensors.get(name)))

    return change


def set_byte(name, value):
    def change(tensors):
        tensors[name].reshape(-1).view(np.uint8)[5] = value

    return change


def swap_nibbles(packed):
    return packed << 4 | packed >> 4
