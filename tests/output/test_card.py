"""The card, judged by the Hub client's loader and by a CommonMark parser."""

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from fp4mix.output.card import record_quality, write_card
from fp4mix.output.manifest import CalibrationRecord, record_bytes, write_manifest
from fp4mix.output.report import Report, read_report, write_report
from tests.support.sample_records import manifest, quality, variant, variant_report

SOURCE_CARD = """\ufeff---\r
license: other\r
license_name: openmdw-1.1\r
license_link: LICENSE\r
language: [en, no]\r
base_model: acme/pretrained\r
model-index: [{name: tiny, results: []}]\r
---\r
# Tiny\r
"""


def card_of(folder, described=None):
    if described:
        write_manifest(folder, described)
    write_card(folder)
    return ModelCard.load(folder / "README.md")


def parse(card):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)


def blocks(card, language):
    return [token.content for token in parse(card) if token.type == "fence" and token.info == language]


def edit(folder, old, new):
    text = (folder / "README.md").read_text()
    assert old in text
    (folder / "README.md").write_text(text.replace(old, new))


def test_a_card_has_the_metadata_the_tables_the_recipe_and_the_credit(tmp_path):
    (tmp_path / "SOURCE_README.md").write_text(SOURCE_CARD, encoding="utf-8")
    used = CalibrationRecord(data="builtin", samples=16, seq_len=128, tokens=2048, sha256="0" * 64)
    side_files = dict.fromkeys(["LICENSE", "SOURCE_README.md", "tokenizer.json"], record_bytes(b""))
    card = card_of(tmp_path, manifest(variant(calibration=used), side_files=side_files))
    assert card.data.to_dict() == {
        "base_model": "acme/tiny",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "openmdw-1.1",
        "license_link": "LICENSE",
        "language": ["en", "no"],
        "library_name": "vllm",
        "tags": ["fp4mix", "quantized", "vllm", "nvfp4"],
    }
    assert "| `mlp-nvfp4` | 100 B | 4.50 | not measured |" in card.text
    assert "| MLP | `nvfp4-w4a16` | 3 | 160 | 4.50 | 90 B |" in card.text
    assert "16 samples (2,048 tokens) of `builtin`" in card.text
    assert "Kept from the source: [LICENSE](LICENSE), [SOURCE_README.md](SOURCE_README.md)." in card.text
    assert [yaml.safe_load(block) for block in blocks(card, "yaml")] == [variant().recipe]
    assert blocks(card, "sh")[0] == "vllm serve .\n"
    assert str(tmp_path) not in card.content


def test_a_local_source_is_no_base_model(tmp_path):
    card = card_of(tmp_path, manifest(name="my model", repo_id=None))
    assert card.data.base_model is None
    assert "No licence was found" in card.text


@pytest.mark.parametrize("front", ["license: [unclosed", "- a list", "license: {a: b}", "a: " + "[" * 2000])
def test_a_broken_source_card_gives_a_card_without_a_licence(tmp_path, front):
    (tmp_path / "SOURCE_README.md").write_text(f"---\n{front}\n---\n")
    assert card_of(tmp_path, manifest()).data.license is None


@pytest.mark.parametrize("target", ["vllm", "gguf"])
@pytest.mark.parametrize(
    "words",
    [
        "<img src=x> [a](https://x.example) ![b](c) *d* _e_ ~~f~~ &amp; | `g` \\",
        "x\n```\n<!-- /fp4mix:method -->\n# heading\n</details><b>\n---",
    ],
)
def test_other_peoples_text_stays_text(tmp_path, target, words):
    recipe = variant().recipe | {"description": words}
    described = manifest(
        variant(words, target, recipe=recipe, files={"a.gguf": record_bytes(b"")}), name=words, repo_id=None
    )
    write_report(
        tmp_path,
        Report(source="x", variants=[variant_report(words, warnings=[words], quality=quality(text=words))]),
    )
    card = card_of(tmp_path, described)
    tokens = parse(card)
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text", "code_inline", "link_open", "link_close"}
    assert all(child.attrs["href"].startswith("fp4mix-") for child in inline if child.type == "link_open")
    assert f"Note: {' '.join(words.split())}" in [child.content for child in inline]
    assert sum(token.type == "heading_open" for token in tokens) == (6 if target == "vllm" else 8)
    assert [yaml.safe_load(block) for block in blocks(card, "yaml")] == [recipe]
    assert card_of(tmp_path).content == card.content


def test_eval_figures_reach_the_card_and_users_edits_stay(tmp_path, caplog):
    card_of(tmp_path, manifest())
    edit(tmp_path, "- quantized\n", "- quantized\n- mine\n")
    edit(tmp_path, "<!-- /fp4mix:title -->", "<!-- /fp4mix:title -->\n\nMy note.")
    edit(tmp_path, "With vLLM, from this folder:", "On two GPUs:")
    edit(tmp_path, "\n", "\r\n")
    record_quality(tmp_path, "mlp-nvfp4", quality(0.0321))
    card = ModelCard.load(tmp_path / "README.md")
    assert "| 0.0321 ± 0.0010 | 87.5% | 12.50 (12.00) |" in card.text
    assert "not measured" not in card.text
    assert "mine" in card.data.tags and "My note." in card.text and "On two GPUs:" in card.text
    assert "not updated: usage." in caplog.text
    assert read_report(tmp_path).variants[0].quality == quality(0.0321)


def test_a_card_of_the_users_own_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\nAll mine.\n")
    assert card_of(tmp_path, manifest()).content == "---\nlicense: mit\n---\nAll mine.\n"


def test_a_gguf_card_names_the_builds_and_flags_a_larger_and_worse_file(tmp_path):
    presets = [
        variant("q8", "gguf", 800, "q8_0_rocmfpx"),
        variant("q3", "gguf", 421, "q3_0_rocmfpx"),
        variant("fast", "gguf", 405, "q4_0_rocmfp4_fast"),
        variant("nvfp4", "gguf", 430, "ggml-nvfp4"),
    ]
    write_manifest(tmp_path, manifest(*presets))
    for name, kld in {"q8": 0.02, "q3": 0.36, "fast": 0.28}.items():
        record_quality(tmp_path, name, quality(kld))
    # Another text, so the figure says nothing about the others.
    record_quality(tmp_path, "nvfp4", quality(0.9, text="code.txt", text_sha256="d" * 64))
    lines = card_of(tmp_path).text.splitlines()
    assert [line for line in lines if "larger and worse" in line] == [
        "> **`tiny-q3.gguf` is both larger and worse than `tiny-fast.gguf`.**"
    ]
    assert any(
        line.startswith("| `tiny-q8.gguf`, `tiny-q3.gguf`, `tiny-fast.gguf` | The ROCmFPX fork")
        for line in lines
    )
    assert any(line.startswith("| `tiny-nvfp4.gguf` | Stock llama.cpp with the NVFP4") for line in lines)
