"""The ROCmFPX presets against the fork's own files: same model, same calibration tokens, same test.

    python benchmarks/gguf_presets.py MODEL_FOLDER FORK_BIN TEST_TEXT WORK_FOLDER

FORK_BIN holds the fork's llama-imatrix and llama-quantize. Files already in WORK_FOLDER are not made again.
"""

import argparse
import json
import subprocess
from pathlib import Path

import torch
from tokenizers import Tokenizer

import fp4mix
from fp4mix.calibration.data.tokenizer import evaluation_chunks, load_tokenizer
from fp4mix.checkpoint.gguf import GgufFile
from fp4mix.checkpoint.gguf_source import GgufStore
from fp4mix.evaluation.candidates import gguf_candidate
from fp4mix.evaluation.kld import score
from fp4mix.models.source import open_source
from fp4mix.network.pool import make_pool
from fp4mix.ranks import Ranks

LENGTH = 512
# By our recipe: the fork's name for the preset, and the end of our file's name.
PRESETS = {
    "rocmfpx-q8": ("Q8_0_ROCMFPX", "Q8_0_ROCMFPX"),
    "rocmfpx-q6": ("Q6_0_ROCMFPX", "Q6_K_ROCMFPX"),
    "rocmfp4-strix": ("Q4_0_ROCMFP4_STRIX", "Q4_0_ROCMFP4_STRIX"),
    "rocmfp4-fast": ("Q4_0_ROCMFP4_FAST", "Q4_0_ROCMFP4_FAST"),
    "rocmfpx-q3": ("Q3_0_ROCMFPX", "Q3_0_ROCMFPX"),
}


def chunks_of(model, text, count):
    tokenizer = load_tokenizer(model.checkpoint.store, model.checkpoint.config)
    return evaluation_chunks(text, tokenizer, LENGTH, count)


def write_calibration(source, model, chunks, work):
    """The start of each text of the built-in corpus: as text for the fork, and as its chunks for us."""
    if not (work / "calibration.txt").exists():
        tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
        files = sorted(Path(fp4mix.__file__).parent.glob("calibration/data/corpus/*.txt"))
        share = chunks * LENGTH // len(files) + 8
        starts = [tokenizer.decode(tokenizer.encode(file.read_text()).ids[:share]) for file in files]
        (work / "calibration.txt").write_text("\n\n".join(start.rstrip("\ufffd") for start in starts))
    rows = chunks_of(model, (work / "calibration.txt").read_text(), chunks).tolist()
    (work / "calibration.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def make_forks_files(source, programs, chunks, work):
    if not (work / "bf16").exists():
        recipe = {"version": 1, "target": "gguf", "rules": [{"match": "*", "format": "keep"}]}
        (work / "BF16.yaml").write_text(json.dumps(recipe))
        fp4mix.export_model(source, work / "bf16", recipe=work / "BF16.yaml")
    [plain] = (work / "bf16").glob("*.gguf")
    imatrix, threads = work / "imatrix.gguf", torch.get_num_threads()
    sizes = ["-c", LENGTH, "--chunks", chunks, "-t", threads, "--no-ppl"]
    commands = {
        imatrix: ["llama-imatrix", "-m", plain, "-f", work / "calibration.txt", "-o", imatrix, *sizes]
    }
    for preset, _ in PRESETS.values():
        path = work / f"fork-{preset}.gguf"
        commands[path] = ["llama-quantize", "--imatrix", imatrix, plain, path, preset, threads]
    for path, (program, *arguments) in commands.items():
        if not path.exists():
            subprocess.run([programs / program, *map(str, arguments)], check=True, capture_output=True)


def make_our_files(source, chunks, work):
    data = {"calib": str(work / "calibration.jsonl"), "samples": chunks, "seq_len": LENGTH}
    defaults = {"source": str(source), "output": str(work / "ours"), **data}
    jobs = [{"recipe": recipe} for recipe in PRESETS]
    (work / "jobs.yaml").write_text(json.dumps({"defaults": defaults, "jobs": jobs}))
    fp4mix.run_batch(work / "jobs.yaml")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "programs", "text", "work"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--calibration-chunks", type=int, default=16)
    parser.add_argument("--test-chunks", type=int, default=8)
    options = parser.parse_args()
    source, work, model = options.source, options.work, open_source(options.source)
    work.mkdir(parents=True, exist_ok=True)
    write_calibration(source, model, options.calibration_chunks, work)
    make_forks_files(source, options.programs, options.calibration_chunks, work)
    make_our_files(source, options.calibration_chunks, work)

    files = []
    for preset, label in PRESETS.values():
        pair = [work / f"fork-{preset}.gguf", *(work / "ours").glob(f"*-{label}.gguf")]
        theirs, ours = (GgufFile(GgufStore(path), path.name).header.tensors for path in pair)
        if theirs != ours:
            raise SystemExit(f"The two {preset} files differ in their tensors' names, shapes or types.")
        files += pair
    candidates = [gguf_candidate(model, GgufStore(path), path.name) for path in files]
    chunks = chunks_of(model, options.text.read_text(), options.test_chunks)
    scores = score(model, candidates, chunks, make_pool(torch.device("cpu"), work / "scratch"), Ranks())
    print("| Recipe | MB | Fork's KLD | Our KLD | Ours over the fork's | Fork's same top | Our same top |")
    print("|---|---|---|---|---|---|---|")
    for recipe, path, theirs, ours in zip(PRESETS, files[1::2], scores[::2], scores[1::2], strict=True):
        klds = " | ".join(f"{each.kld:.4f} ± {each.kld_stderr:.4f}" for each in (theirs, ours))
        print(
            f"| `{recipe}` | {path.stat().st_size / 1e6:.1f} | {klds} | {ours.kld / theirs.kld:.3f} "
            f"| {theirs.same_top:.1%} | {ours.same_top:.1%} |"
        )


if __name__ == "__main__":
    main()
