"""KL divergence of NVFP4 exports as a share of `max` rounding's, beside ModelOpt and llm-compressor.

    python benchmarks/accuracy.py WORK_FOLDER --wikitext wiki.test.raw --llm-compressor-python PEER/bin/python

llm-compressor pins another transformers, so give it an environment of its own. The folder keeps every export
and figure, and a rerun goes on from there. Exits with 1 if a target is missed.
"""

import argparse
import dataclasses
import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from measure import measure, processor
from tokenizers import Tokenizer

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
FP4MIX = [sys.executable, "-m", "fp4mix"]
PEERS = Path(__file__).with_name("accuracy_peers.py")
NARROW_TOPICS = ("execmodel", "objects", "naming", "exceptions", "types", "import")
CODE_MODULES = ("argparse", "difflib", "tarfile", "statistics", "smtplib", "datetime")
LICENCES = ("GPL-3", "Apache-2.0", "MPL-2.0", "GFDL-1.3", "Artistic", "CC0-1.0")

# The model, the method, and for each text the chunks scored and the largest share of `max` that passes.
ROWS = [
    ("smollm2", "defaults", {"wikitext": (40, 0.45), "code": (8, 0.45), "licences": (8, 0.45)}),
    ("smollm2", "narrow", {"wikitext": (40, 0.55)}),
    ("granite", "defaults", {"wikitext": (8, 0.60)}),
    ("smollm2", "llm-compressor", {"wikitext": (40, None)}),
    ("smollm2", "modelopt", {"wikitext": (40, None)}),
    ("smollm2", "weighted", {"wikitext": (40, None)}),
    ("smollm2", "search", {"wikitext": (40, None)}),
]


def excerpts(paths, start, length):
    return "\n\n".join(path.read_text()[start : start + length] for path in paths)


class Benchmark:
    def __init__(self, arguments):
        self.arguments, self.folder = arguments, arguments.folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)

    def remembered(self, name, find):
        path = self.folder / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(find()))
        return json.loads(path.read_text())

    def source(self, model):
        return snapshot_download(MODELS[model], allow_patterns=["*.json", "*.safetensors", "merges.txt"])

    def narrow_set(self):
        """16 x 512 tokens of Python's language reference, as ids, so that every tool gets the same."""
        text = re.sub(" +", " ", "\n\n".join(topics[name] for name in NARROW_TOPICS))
        ids = Tokenizer.from_file(f"{self.source('smollm2')}/tokenizer.json").encode(text).ids
        rows = [json.dumps({"input_ids": ids[start : start + 512]}) for start in range(0, 16 * 512, 512)]
        path = self.folder / "narrow.jsonl"
        path.write_text("\n".join(rows))
        return path

    def text(self, name):
        if name == "wikitext":
            return self.arguments.wikitext
        path = self.folder / f"{name}.txt"
        if name == "code":
            library = Path(sysconfig.get_path("stdlib"))
            path.write_text(excerpts((library / f"{module}.py" for module in CODE_MODULES), 20_000, 3000))
        else:
            path.write_text(excerpts((self.arguments.licences / name for name in LICENCES), 0, 4000))
        return path

    def command(self, model, method, output):
        source = self.source(model)
        if method in ("modelopt", "llm-compressor"):
            python = sys.executable if method == "modelopt" else self.arguments.llm_compressor_python
            return [python, PEERS, method, source, self.narrow_set(), output]
        flags = ["--rounding", method] if method in ("max", "search", "weighted") else []
        if method in ("narrow", "weighted"):
            flags += ["--calib", self.narrow_set(), "--samples", 16]
        return [*FP4MIX, "export", source, output, *flags]

    def export(self, model, method):
        """The folder, and what making it cost."""
        output = self.folder / f"{model}-{method}"

        def run():
            return dataclasses.asdict(measure(self.command(model, method, output)))

        return output, self.remembered(f"{output.name}-usage", run)

    def kld(self, model, method, text, chunks):
        def run():
            output = self.export(model, method)[0]
            if method == "llm-compressor":
                output = in_modelopt_layout(output, self.export(model, "max")[0])
            flags = [
                "--text",
                self.text(text),
                "--chunks",
                chunks,
                "--cache",
                self.arguments.cache or self.folder / "cache",
            ]
            command = [*FP4MIX, "eval", output, "--source", self.source(model), *flags, "--json"]
            return json.loads(subprocess.run(map(str, command), check=True, stdout=subprocess.PIPE).stdout)

        return self.remembered(f"{model}-{method}-{text}-{chunks}", run)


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
    names = [f"{model}-{method}" for model, method, _ in ROWS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--no-eval", action="store_true", help="only export and time")
    arguments = parser.parse_args()

    benchmark, missed, seconds = Benchmark(arguments), [], {}
    print(processor())
    for name, (model, method, texts) in zip(names, ROWS, strict=True):
        if name not in arguments.only:
            continue
        usage = benchmark.export(model, method)[1]
        seconds[method] = usage["cpu_seconds"]
        print(
            f"{name}: {usage['wall_seconds']:.0f} s, {usage['cpu_seconds']:.0f} CPU-s, "
            f"{usage['peak_bytes'] / 2**30:.1f} GiB",
            flush=True,
        )
        for text, (chunks, target) in {} if arguments.no_eval else texts.items():
            found, plain = (benchmark.kld(model, each, text, chunks) for each in (method, "max"))
            share = found["kld"] / plain["kld"]
            print(
                f"  {text}, {chunks} chunks: KLD {found['kld']:.4f} +- {found['kld_stderr']:.4f}, "
                f"{share:.3f} of max's {plain['kld']:.4f}; "
                f"same top {found['same_top']:.1%} against {plain['same_top']:.1%}",
                flush=True,
            )
            if target and share > target:
                missed.append(f"{name} on {text}: {share:.3f} is above {target}")
    if {"narrow", "llm-compressor"} <= seconds.keys():
        ratio = seconds["llm-compressor"] / seconds["narrow"]
        print(f"On the narrow set llm-compressor takes {ratio:.2f} times our CPU time")
        if ratio < 2:
            missed.append("the export is not twice as fast as llm-compressor's")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
