"""SmolLM2 as gguf-nvfp4, in stock llama.cpp."""

import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import fp4mix
from tests.support import llamacpp
from tests.support.gguf_samples import TEXT, export_file, write_recipe
from tests.support.real_models import SMOLLM2, SMOLLM2_COMMIT

pytestmark = pytest.mark.llamacpp

CORPUS = Path(fp4mix.__file__).parent / "calibration" / "data" / "corpus"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    data = {"calib": CORPUS / "reference.txt", "samples": 2, "seq_len": 256}
    out = tmp_path_factory.mktemp("smol") / "out"
    return export_file(SMOLLM2, out, "gguf-nvfp4", revision=SMOLLM2_COMMIT, rounding="weighted", **data)


def test_it_tokenizes_as_the_source_does(model, tmp_path):
    starts = [file.read_text()[:4000] for file in sorted(CORPUS.glob("*.txt"))]
    text = "".join([TEXT, "<|im_start|>user\n", *starts])
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json", revision=SMOLLM2_COMMIT))
    assert llamacpp.tokenize(model, text, tmp_path) == tokenizer.encode(text).ids


def test_it_answers_a_question_through_its_chat_template(model):
    question = ("-p", "What is the capital of France?", "--jinja", "--single-turn")
    answer, _ = llamacpp.run(
        "llama-completion", "-m", model, *question, "--temp", 0, "-n", 32, "-c", 256, "-t", 1
    )
    assert re.search(r"assistant\s.*Paris", answer, re.DOTALL)


def test_llama_perplexity_agrees_with_eval(model, tmp_path):
    text, base = CORPUS / "science.txt", ("--kl-divergence-base", tmp_path / "logits")
    plain = export_file(SMOLLM2, tmp_path / "plain", write_recipe(tmp_path, "keep"), revision=SMOLLM2_COMMIT)
    llamacpp.perplexity(plain, text, 512, 2, *base)
    printed = llamacpp.perplexity(model, text, 512, 2, *base, "--kl-divergence")
    ours = fp4mix.evaluate_checkpoint(model.parent, SMOLLM2, text=text, chunks=2).quality
    labels = {r"Mean +KLD": ours.kld, r"Mean PPL\(Q\)": ours.perplexity, "Same top p": 100 * ours.same_top}
    for label, value in labels.items():
        theirs = float(re.search(rf"{label} *: *([\d.]+)", printed)[1])
        print(f"{label}: llama-perplexity {theirs}, eval {value}")
        assert value == pytest.approx(theirs, rel=0.05)
