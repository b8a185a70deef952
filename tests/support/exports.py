"""Small things that tests of whole exports share."""

import json
import shutil

import numpy as np
import yaml

# Few and short, of three lengths, so that batches are uneven.
SAMPLES = [
    np.random.default_rng(n).integers(20, 384, size).tolist() for n, size in enumerate([40, 40, 33, 40, 7])
]


def write_samples(folder, samples=SAMPLES):
    """Returns the options that calibrate on them."""
    path = folder / "samples.jsonl"
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in samples))
    return {"calib": path, "samples": len(samples)}


def write_recipe(folder, *rules, **keys):
    """Each rule is a (pattern, format) pair or a mapping."""
    rules = [rule if isinstance(rule, dict) else {"match": rule[0], "format": rule[1]} for rule in rules]
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump({"version": 1, "rules": rules, **keys}))
    return path


def copy_of(source, folder):
    return shutil.copytree(source, folder / "source")


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def contents(folder, pattern="*"):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob(pattern) if path.is_file()
    }


def as_flags(options):
    return [text for key, value in options.items() for text in (f"--{key.replace('_', '-')}", str(value))]
