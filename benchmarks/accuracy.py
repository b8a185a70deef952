"""KL divergence of NVFP4 exports as a share of `max` rounding's, beside ModelOpt and llm-compressor.

    python benchmarks/accuracy.py WORK_FOLDER --wikitext wiki.test.raw --llm-compressor-python PEER/bin/python

llm-compressor pins another transformers, so give it an environment of its own. The folder keeps every export
and figure, and a rerun goes on from there; ours are made again if fp4mix has changed. Exits with 1 if a
target is missed.
"""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from measure import measure
from tokenizers import Tokenizer
from trained_models import download

import fp4mix
from fp4mix.calibration.data.samples import load_samples
from fp4mix.models.source import open_source
from fp4mix.recipes.loading import load_recipe

FP4MIX = [sys.executable, "-m", "fp4mix"]
PEERS = Path(__file__).with_name("accuracy_peers.py")
NARROW_TOPICS = ("execmodel", "objects", "naming", "exceptions", "types", "import")
# The narrow set's own domain, in passages that it lacks.
REFERENCE_TOPICS = ("assignment", "calls", "comparisons", "formatstrings", "function", "try")
CODE_MODULES = ("argparse", "difflib", "tarfile", "statistics", "smtplib", "datetime")
LICENCES = ("GPL-3", "Apache-2.0", "MPL-2.0", "GFDL-1.3", "Artistic", "CC0-1.0")

OURS = ("max", "search", "weighted", "gptq")
THEIRS = ("modelopt-hessian", "modelopt-gptq", "llm-compressor-gptq", "llm-compressor-imatrix")
CHUNKS = {"wikitext": 40, "code": 8, "licences": 8, "reference": 8}


class Export(NamedTuple):
    model: str
    method: str
    # "narrow", "builtin", "blend" of the two, or None for a method that needs none.
    data: str | None = None
    # None: the model's default.
    recipe: str | None = None

    def __str__(self):
        return "-".join(filter(None, self))


# For each text that an export is scored on, the largest share of `max` that passes.
ROWS = {
    Export("smollm2", "gptq", "builtin"): {"wikitext": 0.45, "code": 0.45, "licences": 0.45},
    Export("smollm2", "gptq", "narrow"): {
        "wikitext": 0.55,
        "code": None,
        "licences": None,
        "reference": None,
    },
    Export("smollm2", "gptq", "blend"): dict.fromkeys(CHUNKS),
    Export("smollm2", "gptq", "builtin", "mlp-nvfp4-w4a4"): {"wikitext": 0.60},
    Export("granite", "gptq", "builtin"): {"wikitext": 0.60},
    Export("smollm2", "weighted", "narrow"): {"wikitext": None},
    Export("smollm2", "search"): {"wikitext": None},
    **{
        Export("smollm2", peer, data): {"wikitext": None} for data in ("narrow", "builtin") for peer in THEIRS
    },
}


def code_hash():
    files = sorted(Path(fp4mix.__file__).parent.rglob("*"))
    contents = (path.read_bytes() for path in files if path.is_file() and "__pycache__" not in path.parts)
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


def excerpts(paths, start, length):
    return "\n\n".join(path.read_text()[start : start + length] for path in paths)


def remembered(path, find):
    if not path.exists():
        path.write_text(json.dumps(find()))
    return json.loads(path.read_text())


class Benchmark:
    def __init__(self, arguments):
        self.arguments, self.folder = arguments, arguments.folder.resolve()
        self.our_folder = self.folder / f"fp4mix-{code_hash()}"
        self.our_folder.mkdir(parents=True, exist_ok=True)

    def samples(self, data):
        """SmolLM2's calibration set as ids, so that every tool gets the same."""
        source = download("smollm2")
        if data == "narrow":
            text = re.sub(" +", " ", "\n\n".join(topics[name] for name in NARROW_TOPICS))
            ids = Tokenizer.from_file(f"{source}/tokenizer.json").encode(text).ids
            rows = [ids[start : start + 512] for start in range(0, 16 * 512, 512)]
        else:
            checkpoint = open_source(source).checkpoint
            samples = load_samples(load_recipe("mlp-nvfp4").calibration, checkpoint.store, checkpoint.config)
            rows = [sample.input_ids.tolist() for sample in samples]
        path = self.folder / f"{data}.jsonl"
        path.write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
        return path

    def text(self, name):
        if name == "wikitext":
            return self.arguments.wikitext
        path = self.folder / f"{name}.txt"
        if name == "code":
            library = Path(sysconfig.get_path("stdlib"))
            path.write_text(excerpts((library / f"{module}.py" for module in CODE_MODULES), 20_000, 3000))
        elif name == "reference":
            path.write_text("\n\n".join(re.sub(" +", " ", topics[each])[:3500] for each in REFERENCE_TOPICS))
        else:
            path.write_text(excerpts((self.arguments.licences / name for name in LICENCES), 0, 4000))
        return path

    def command(self, export, output):
        source, method = download(export.model), export.method
        if method in THEIRS:
            python = sys.executable if "modelopt" in method else self.arguments.llm_compressor_python
            return [python, PEERS, method, source, self.samples(export.data), output]
        flags = [] if method == "gptq" else ["--rounding", method]
        if export.data == "narrow":
            flags += ["--calib", self.samples("narrow"), "--samples", 16]
        if export.data == "blend":
            flags += ["--calib", self.samples("narrow"), "--calib", "builtin:share=3"]
        if export.recipe:
            flags += ["--recipe", export.recipe]
        return [*FP4MIX, "export", source, output, *flags]

    def place(self, export):
        return (self.our_folder if export.method in OURS else self.folder) / str(export)

    def output(self, export):
        output = self.place(export)
        remembered(Path(f"{output}.json"), lambda: str(measure(self.command(export, output))))
        return output

    def kld(self, export, text):
        def run():
            output = self.output(export)
            if "llm-compressor" in export.method:
                output = in_modelopt_layout(output, self.output(Export(export.model, "max")))
            flags = [
                "--source",
                download(export.model),
                "--text",
                self.text(text),
                "--chunks",
                CHUNKS[text],
            ]
            flags += ["--cache", self.arguments.cache or self.folder / "cache", "--json"]
            command = map(str, [*FP4MIX, "eval", output, *flags])
            return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

        return remembered(Path(f"{self.place(export)}-{text}.json"), run)


def in_modelopt_layout(folder, ours):
    """compressed-tensors has the same codes and block scales under other names, and 1 / the global scale."""
    from safetensors.torch import load_file, save_file

    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(".weight_global_scale"):
            tensors[name.replace("_global_scale", "_scale_2")] = 1 / tensor.reshape(())
        else:
            tensors[name.removesuffix("_packed")] = tensor
    renamed = folder.with_name(f"{folder.name}-renamed")
    renamed.mkdir(exist_ok=True)
    save_file(tensors, renamed / "model.safetensors")
    for name in ("config.json", "hf_quant_config.json"):
        shutil.copy(ours / name, renamed)
    return renamed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wikitext", type=Path, required=True, help="WikiText-2's raw test split")
    parser.add_argument("--licences", type=Path, default=Path("/usr/share/common-licenses"))
    parser.add_argument("--llm-compressor-python", default=sys.executable)
    parser.add_argument("--cache", type=Path, help="for `fp4mix eval --cache`")
    names = list(map(str, ROWS))
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    arguments = parser.parse_args()

    benchmark, missed = Benchmark(arguments), []
    for export in (row for row in ROWS if str(row) in arguments.only):
        for text, target in ROWS[export].items():
            found, plain = (
                benchmark.kld(each, text) for each in (export, export._replace(method="max", data=None))
            )
            share = found["kld"] / plain["kld"]
            print(
                f"{export} on {text}: KLD {found['kld']:.4f} +- {found['kld_stderr']:.4f}, "
                f"{share:.3f} of max's {plain['kld']:.4f}; "
                f"same top {found['same_top']:.1%} against {plain['same_top']:.1%}",
                flush=True,
            )
            if target and share > target:
                missed.append(f"{export} on {text}: {share:.3f} is above {target}")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
