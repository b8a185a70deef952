"""Stock llama.cpp's programs, from the folder LLAMA_CPP_BIN or from the PATH."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest


def program(name):
    found = shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN"))
    if found is None:
        pytest.fail(
            f"{name} was not found. Install conda-forge's llama.cpp, and set LLAMA_CPP_BIN to its bin."
        )
    return Path(found)


def run(name, *arguments):
    """What the program printed: stdout, then stderr."""
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout, done.stderr


def tokenize(model, text, folder):
    (folder / "prompt.txt").write_bytes(text.encode())
    arguments = ("-m", model, "-f", folder / "prompt.txt", "--ids", "--no-escape", "--log-disable")
    return [int(each) for each in run("llama-tokenize", *arguments)[0].strip("[]\n").split(",")]


def perplexity(model, text_file, length, chunks, *more):
    sizes = ("-c", length, "-b", length, "--chunks", chunks, "-t", 1)
    return "".join(run("llama-perplexity", "-m", model, "-f", text_file, *sizes, "--no-warmup", *more))


def log_probabilities(model, text_file, length, folder):
    """The tokens of one chunk, and what llama.cpp predicts at positions `length // 2` to `length - 2`."""
    perplexity(model, text_file, length, 1, "--kl-divergence-base", folder / "logits", "-fa", "off")
    data = (folder / "logits").read_bytes()
    vocabulary = int(np.frombuffer(data, "<i4", 3, 8)[1])
    record = np.dtype([("step", "<f4"), ("floor", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, record, offset=20 + 4 * length)
    values = rows["floor"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocabulary]
    return np.frombuffer(data, "<i4", length, 20).astype(np.int64), values
