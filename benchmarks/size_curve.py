"""KL divergence against size: `--target-size` beside FP8 for the first and last layers.

    python benchmarks/size_curve.py WORK_FOLDER --text wiki.test.raw

Both sides get the same rounding and calibration. The first-and-last side gets whole layers until it is at
least as large as the budget. Exits with 1 if a budget is missed or a choice loses. Exports are reused.
"""

import argparse
import json
import sys
from itertools import pairwise
from pathlib import Path

import yaml
from trained_models import download

import fp4mix
from fp4mix.inputs import parse_size
from fp4mix.models.source import open_source

LINEARS = ["attention", "mlp", "experts", "shared_experts", "mamba", "latent"]


def ends_recipe(folder, count):
    """FP8 for this many layers, taken from the two ends in turn, and NVFP4 for the rest."""
    ends = f"i < {(count + 1) // 2} or i >= n - {count // 2}"
    rules = [
        {"component": LINEARS, "layers": ends, "format": "fp8", "optional": True},
        {"component": LINEARS, "format": "nvfp4-w4a16", "optional": True},
    ]
    path = folder / f"ends-{count}.yaml"
    path.write_text(yaml.safe_dump({"version": 1, "rules": rules}))
    return str(path)


def export_all(arguments):
    """Returns the number of layers, and how many of them are FP8 beside each budget."""
    folder, source = arguments.folder.resolve(), arguments.source
    folder.mkdir(parents=True, exist_ok=True)
    layers = open_source(source).layer_count
    sizes = [
        fp4mix.plan_export(source, recipe=ends_recipe(folder, n)).output_bytes for n in range(layers + 1)
    ]
    counts = {
        budget: next((n for n, size in enumerate(sizes) if size >= parse_size(budget)), layers)
        for budget in arguments.budgets
    }
    jobs = [{"output": str(folder / budget), "target_size": budget} for budget in counts]
    jobs += [
        {"output": str(folder / f"ends-{count}"), "recipe": ends_recipe(folder, count)}
        for count in sorted({0, *counts.values(), layers})
    ]
    defaults = {"source": source, "rounding": arguments.rounding, "samples": arguments.samples}
    (folder / "jobs.yaml").write_text(yaml.safe_dump({"defaults": defaults, "jobs": jobs}))
    if not fp4mix.run_batch(folder / "jobs.yaml").ok:
        sys.exit("An export failed.")
    return layers, counts


def score(arguments, name, label):
    output = arguments.folder / name
    quality = fp4mix.evaluate_checkpoint(
        output,
        arguments.source,
        text=arguments.text,
        chunks=arguments.chunks,
        cache=arguments.folder / "cache",
    ).quality
    size = sum(path.stat().st_size for path in output.glob("*.safetensors"))
    layers = json.loads((output / "config.json").read_text())["quantization_config"]["quantized_layers"]
    eights = sum(layer["quant_algo"] == "FP8" for layer in layers.values())
    figures = f"{quality.kld:.4f} ± {quality.kld_stderr:.4f} | {quality.same_top:.1%}"
    print(f"| {label} | {size:,} | {len(layers) - eights} | {eights} | {figures} |", flush=True)
    return size, quality.kld


def parse_arguments(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", help="A folder or a Hub id. Default: SmolLM2.")
    parser.add_argument("--budgets", nargs="+", default=["128MB", "140MB", "152MB"], help="In rising order.")
    parser.add_argument("--text", help="Default: the text of `fp4mix eval`.")
    parser.add_argument("--rounding", default="search")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--chunks", type=int, default=8)
    arguments = parser.parse_args(words)
    arguments.source = arguments.source or download("smollm2")
    return arguments


def main():
    arguments = parse_arguments()
    layers, counts = export_all(arguments)
    print("| Formats | Weight files, bytes | NVFP4 matrices | FP8 matrices | KLD | Same top |")
    print("|---|--:|--:|--:|--:|--:|")
    curve, failures = [score(arguments, "ends-0", "All NVFP4")[1]], []
    for budget, count in counts.items():
        size, kld = score(arguments, budget, f"`--target-size {budget}`")
        _, theirs = score(arguments, f"ends-{count}", f"FP8 for {count} first and last layers")
        curve.append(kld)
        if not 0.95 * parse_size(budget) <= size <= parse_size(budget):
            failures.append(f"{budget}: the files are not within 5% below the budget.")
        if kld >= theirs:
            failures.append(f"{budget}: the first and last layers do as well.")
    score(arguments, f"ends-{layers}", "All FP8")
    if any(smaller <= larger for smaller, larger in pairwise(curve)):
        failures.append("The divergence does not fall as the size grows.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
