"""Every class that transformers and vLLM share is calibrated rightly, or refused with its true cause."""

import re
from pydoc_data.topics import topics

import pytest
import torch

from fp4mix import InputError, evaluate_checkpoint, export_model, verify_checkpoint
from fp4mix.evaluation import run as evaluation
from tests.support import published, zoo
from tests.support.decode import decode, read_tensors
from tests.support.exports import SAMPLES, write_recipe, write_samples
from tests.support.plain_eval import log_probabilities
from tests.support.plain_ranges import PlainRanges

TEXT = topics["execmodel"][:3000]
COMPONENTS = "attention linear_attention mamba mlp experts shared_experts latent per_layer lm_head"
# Ids below 21 stand for images and the like.
TOKENS = [[max(token, 21) for token in sample] for sample in SAMPLES]
REFUSED = {
    "aria": "stacked in a layout that fp4mix does not know",
    "diffusion_gemma": "does not have a position for each token",
    "dory": "transformers makes 3 layers of its 6",
    "ernie4_5_vl_moe": "gives its tokens . experts, and fp4mix finds",
    "gpt2": "vLLM transposes it",
    "gpt_oss": "stacked with biases",
    "hrm_text": "do not each run once",
    **dict.fromkeys(("inkling2", "inkling2_loop", "inkling_mm_model"), "gate and up rows are interleaved"),
    # Each expert ends in a norm.
    "muse_spark": r"layers\.0\.\* .* another sum of the experts",
    "zamba2": "shares .* with another layer",
}


def judge(source, folder, monkeypatch):
    rule = {"component": COMPONENTS.split(), "format": "fp8"}
    options = {"recipe": write_recipe(folder, rule, kv_cache="fp8"), "rounding": "gptq"}
    out = export_model(source, folder / "out", **options, **write_samples(folder, TOKENS)).output
    assert verify_checkpoint(out, source).problems == []

    model, stored, decoded = zoo.load(source), read_tensors(out), decode(out)
    plain, unrun, quantized = PlainRanges(model, TOKENS), [], 0
    for name, scale in stored.items():
        if name.endswith(".input_scale"):
            matrix = decoded[name.replace("input_scale", "weight")]
            quantized += matrix.size
            if (amax := plain.of(matrix)) is None:
                unrun.append(name)
            else:
                assert float(scale) * 448 == pytest.approx(amax, rel=0.02), name
        elif match := re.search(r"\.(\d+)\..*\.([kv])_scale", name):
            assert float(scale) * 448 == pytest.approx(plain.cache[int(match[1]), match[2]], rel=0.02), name
    # A router may pass an expert over.
    assert len(unrun) <= sum(".experts." in name for name in stored if "input_scale" in name) / 2
    assert [name for name in unrun if ".experts." not in name] == []
    lists = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList)]
    assert quantized > max(sum(each.numel() for each in layers.parameters()) for layers in lists) / 2

    chunks, cut = [], evaluation.cut_text
    monkeypatch.setattr(evaluation, "cut_text", lambda *given: chunks.append(cut(*given)) or chunks[-1])
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    scoring = {"text": folder / "text.txt", "chunks": 2, "chunk_tokens": 64}
    quality = evaluate_checkpoint(out, source, record=False, **scoring).quality
    ids = torch.from_numpy(chunks[0])
    loss = -log_probabilities(model, ids).gather(-1, ids[:, 33:, None]).mean()
    assert quality.source_perplexity == pytest.approx(loss.exp().item(), rel=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in zoo.CLASSES if name not in zoo.UNBUILDABLE])
def test_class(name, tmp_path, monkeypatch):
    source = zoo.build(name, tmp_path / "source")
    if name not in REFUSED:
        return judge(source, tmp_path, monkeypatch)
    with pytest.raises(InputError, match=REFUSED[name]):
        judge(source, tmp_path, monkeypatch)
    assert not (tmp_path / "out").exists()
    return None


def test_nine_in_ten_classes_are_calibrated():
    assert len(REFUSED | zoo.UNBUILDABLE) <= len(zoo.CLASSES) / 10


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in published.FAMILIES if name != "gpt_oss"])
def test_family_as_published(name, tmp_path, monkeypatch):
    judge(published.build(name, tmp_path / "source"), tmp_path, monkeypatch)
