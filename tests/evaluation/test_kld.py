"""`eval` against plain forward passes of whole transformers models on the decoded weights."""

import json
import os
import socket
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

from fp4mix import InputError, evaluate_checkpoint, export_model, verify_checkpoint
from fp4mix.cli import run
from fp4mix.evaluation import final_states, kld, text
from fp4mix.network import pool
from fp4mix.output.report import read_report
from tests.support.bolt_headers import block_settings
from tests.support.damage import edit_tensors, remove, replace, set_byte, unhashed_copy
from tests.support.exports import as_flags, contents, write_recipe, write_samples
from tests.support.modelopt_exports import LIGHTNING, modelopt_checkpoint
from tests.support.plain_eval import cut, plain_figures
from tests.support.real_models import SMOLLM2, SMOLLM2_COMMIT
from tests.support.tiny_models import KINDS

TEXT = "\n".join(topics[key] for key in ("execmodel", "objects", "types"))
CHUNKS, LENGTH = 6, 64


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "reference.txt"
    path.write_text(TEXT[:1500], encoding="utf-8")
    return {"text": path, "chunks": CHUNKS, "chunk_tokens": LENGTH}


@pytest.fixture
def llama(tiny, tmp_path):
    export_model(tiny("llama"), tmp_path / "out", rounding="max")
    return tmp_path / "out", tiny("llama")


def ids_of(source):
    return cut(source, TEXT[:1500], CHUNKS, LENGTH, bos=1 if "gemma4" in source.name else None)


def figures_of(quality, keys):
    return {key: getattr(quality, key) for key in keys}


@pytest.mark.parametrize("kind", KINDS)
def test_every_figure_is_a_plain_forward_passes(tiny, tmp_path, options, kind):
    source, out = tiny(kind), tmp_path / "out"
    export_model(source, out, recipe=write_recipe(tmp_path, ("*", "nvfp4-w4a16")), rounding="max")
    expected = plain_figures(source, out, ids_of(source))
    quality = evaluate_checkpoint(out, source, **options).quality
    assert expected["kld"] > 1e-4
    assert figures_of(quality, expected) == pytest.approx(expected, rel=1e-3)


# Every token takes every expert, since a choice that flips would drown what rounding adds.
OVERRIDES = {
    "gemma4": {"num_kv_shared_layers": 4},
    "mixtral": {"num_experts_per_tok": 4},
    "qwen2_moe": {"num_experts_per_tok": 4},
    "bolt": block_settings("MEM*E", "4x96 4x64", top_k=4),
}
# The model, the rules, the cache's format, and a part of the rounding whose loss must show.
SIMULATIONS = {
    "FP8": ("llama", [("*", "fp8")], "bf16", "down_proj"),
    "FP8 for each token": ("qwen2", [("*", "fp8-dynamic")], "bf16", "down_proj"),
    "FP8 head": ("llama", [("lm_head", "fp8")], "bf16", "lm_head"),
    "FP8 experts": ("mixtral", [("*.experts.*", "fp8")], "bf16", "w2"),
    "W4A4": ("mistral", [("*.mlp.*", "nvfp4-w4a4")], "bf16", r"1\.mlp\.down_proj"),
    "W4A4 experts": ("qwen2_moe", [("*expert*", "nvfp4-w4a4")], "bf16", "shared_expert"),
    "KV cache": ("qwen3", [("*.0.mlp.down_proj", "fp8")], "fp8", "k_scale"),
    "shared KV cache": ("gemma4", [("*.[45].mlp.down_proj", "nvfp4-w4a16")], "fp8", r"\.[2-5]\..*[kv]_scale"),
    "Mamba": ("bolt", [("*.[02].mixer.*_proj", "fp8")], "fp8", "out_proj"),
}


@pytest.mark.parametrize("case", SIMULATIONS)
def test_activations_and_the_cache_are_rounded_as_independent_hooks_round_them(tiny, tmp_path, options, case):
    kind, rules, kv_cache, part = SIMULATIONS[case]
    source, out = tiny(kind, **OVERRIDES.get(kind, {})), tmp_path / "out"
    recipe = write_recipe(tmp_path, *rules, kv_cache=kv_cache)
    export_model(source, out, recipe=recipe, rounding="max", **write_samples(tmp_path))
    weights, served, faulty = (
        plain_figures(source, out, ids_of(source), *how)["kld"] for how in ([False], [True], [True, part])
    )
    # F32 leaves about 2e-8 in a KLD. Rounded inputs add about as much as rounded weights do.
    assert weights > 1e-4 and served > 1.5 * weights
    found = evaluate_checkpoint(out, source, **options).quality
    assert found.kld == pytest.approx(served, rel=0.02)
    assert found.kld != pytest.approx(faulty, rel=0.02)
    found = evaluate_checkpoint(out, source, weights_only=True, **options).quality
    assert found.weights_only and found.kld == pytest.approx(weights, rel=0.002)


def test_unlikely_tokens_are_left_out_of_the_sum(tiny, tmp_path, options):
    """With so sharp a head most tokens are below llama.cpp's limit."""
    source, out = tiny("llama", edit=replace("lm_head.weight", lambda head: 12 * head)), tmp_path / "out"
    export_model(source, out, rounding="max")
    expected = plain_figures(source, out, ids_of(source))
    assert evaluate_checkpoint(out, source, **options).quality.kld == pytest.approx(expected["kld"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "preset", "kv_cache"),
    [
        ("llama", "FP8_DEFAULT_CFG", True),
        ("qwen3_moe", "NVFP4_MLP_ONLY_CFG", False),
        ("granitemoe", "W4A16_NVFP4_CFG", False),
        ("nemotron_h", LIGHTNING, False),
    ],
)
def test_modelopts_checkpoints_are_scored(tiny, tmp_path, options, kind, preset, kv_cache):
    source = tiny(kind)
    theirs = modelopt_checkpoint(source, tmp_path / "theirs", preset, kv_cache)
    before = contents(theirs)
    result = evaluate_checkpoint(theirs, source, **options)
    assert result.quality.kld == pytest.approx(
        plain_figures(source, theirs, ids_of(source), True)["kld"], rel=0.02
    )
    assert not result.recorded and contents(theirs) == before


@pytest.mark.slow
def test_smollm2(tmp_path):
    from fp4mix.checkpoint.source import open_store

    out = tmp_path / "out"
    export_model(SMOLLM2, out, revision=SMOLLM2_COMMIT, rounding="max")
    assert verify_checkpoint(out, SMOLLM2).problems == []
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    source = open_store(SMOLLM2, SMOLLM2_COMMIT).path("tokenizer.json").parent
    expected = plain_figures(source, out, cut(source, TEXT, 2, 512))
    quality = evaluate_checkpoint(out, SMOLLM2, text=tmp_path / "text.txt", chunks=2).quality
    assert figures_of(quality, expected) == pytest.approx(expected, rel=0.005)


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_figures(tiny, tmp_path, options):
    export_model(tiny("bolt"), tmp_path / "out", device="cpu", **write_samples(tmp_path))
    cpu, gpu = (
        evaluate_checkpoint(
            tmp_path / "out", tiny("bolt"), device=device, weights_only=True, **options
        ).quality
        for device in ("cpu", "cuda")
    )
    assert (gpu.kld, gpu.perplexity) == pytest.approx((cpu.kld, cpu.perplexity), rel=0.01)


def test_nothing_has_to_fit_in_memory(tiny, tmp_path, options, monkeypatch):
    source, out = tiny("granitemoe"), tmp_path / "out"
    export_model(source, out, rounding="max")
    held = evaluate_checkpoint(out, source, **options).quality
    monkeypatch.setattr(pool, "CPU_ACTIVATION_BYTES", 0)
    for name, elements in (("_LOGIT_ELEMENTS", 50), ("_HEAD_RUN_ELEMENTS", 33), ("_CACHED_ELEMENTS", 7)):
        monkeypatch.setattr(kld, name, elements * 384)
    in_runs = evaluate_checkpoint(out, source, **options).quality
    keys = ("kld", "kld_stderr", "kld_p99", "same_top", "perplexity", "source_perplexity")
    assert figures_of(in_runs, keys) == pytest.approx(figures_of(held, keys), rel=1e-3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out"]


def count_passes(monkeypatch):
    passes, run_model = [], final_states._run
    monkeypatch.setattr(final_states, "_run", lambda *given: passes.append(1) or run_model(*given))
    return passes


def test_the_cache_spares_the_sources_pass_and_is_never_stale(llama, tiny, tmp_path, options, monkeypatch):
    passes, cached = count_passes(monkeypatch), options | {"cache": tmp_path / "cache"}
    first, second = (evaluate_checkpoint(*llama, **cached).quality for _ in range(2))
    assert first == second and len(passes) == 3
    [states] = (tmp_path / "cache").glob("*/final")
    states.write_bytes(states.read_bytes()[::-1])
    assert evaluate_checkpoint(*llama, **cached).quality == first and len(passes) == 5
    evaluate_checkpoint(*llama, **cached | {"chunk_tokens": 32, "chunks": 12})
    evaluate_checkpoint(llama[0], tiny("llama", seed=1), **cached)
    assert len(passes) == 9


def test_gguf_presets_share_one_pass_of_the_source(tiny, tmp_path, options, monkeypatch, capsys):
    source, out = tiny("llama"), tmp_path / "out"
    for recipe in ("rocmfp4-fast", "rocmfpx-q8"):
        export_model(source, out, recipe=recipe, rounding="search")
    passes = count_passes(monkeypatch)
    assert run(["eval", str(out), "--source", str(source), "--json", *as_flags(options)]) == 0
    variants = json.loads(capsys.readouterr().out)["variants"]
    four, eight = (variants[name]["kld"] for name in sorted(variants))
    assert len(passes) == 3 and 0 < 20 * eight < four < 0.1
    assert sorted(entry.quality.kld for entry in read_report(out).variants) == [eight, four]
    [file] = unhashed_copy(out, tmp_path).glob("*FAST.gguf")
    assert evaluate_checkpoint(file, source, **options).quality.kld == four
    assert evaluate_checkpoint(out, source, variant="rocmfpx-q8", **options).quality.kld == eight


def test_the_command_prints_and_records_the_figures(llama, options, capsys):
    out, source = llama
    command = ["eval", str(out), "--source", str(source), *as_flags(options | {"chunks": 99})]
    before = contents(out)
    assert run([*command, "--no-record"]) == 0 and contents(out) == before
    table = capsys.readouterr()
    assert run([*command, "--json"]) == 0
    printed, recorded = json.loads(capsys.readouterr().out), read_report(out).variants[0].quality
    assert recorded.model_dump().items() <= printed.items() and printed["text"] == "reference.txt"
    assert f"{printed['kld']:.5f}" in table.out and f"only {printed['chunks']} of the 99 chunks" in table.err
    assert contents(out)["README.md"] != before["README.md"] and verify_checkpoint(out).ok


def test_figures_are_still_given_where_they_cannot_be_recorded(llama, tiny, options, caplog):
    out, source = llama
    assert not evaluate_checkpoint(out, tiny("llama", seed=1), **options).recorded
    assert "was not made from" in caplog.text and read_report(out).variants[0].quality is None
    (out / "fp4mix-report.json").write_text("{")
    result = evaluate_checkpoint(out, source, **options)
    assert result.quality.kld > 0 and not result.recorded and "not recorded in the report" in caplog.text


def test_a_hub_source_is_streamed(tiny, tmp_path, options, hub):
    source = tiny("llama", shards=4, tie_word_embeddings=True)
    export_model(source, tmp_path / "out", rounding="max")
    hub.publish("acme/tiny", source)
    streamed = evaluate_checkpoint(tmp_path / "out", "acme/tiny", stream_download=True, **options)
    assert streamed == evaluate_checkpoint(tmp_path / "out", source, **options)
    assert not list(tmp_path.glob("hf-home/**/*.safetensors"))


UP = "model.layers.1.mlp.up_proj."


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (remove(f"{UP}weight_scale_2"), "weight_scale_2 is missing"),
        (remove(UP), f"has no {UP}weight"),
        (set_byte(f"{UP}weight_scale", 0x7F), f"{UP}weight of copy holds NaN"),
        (replace("model.norm.weight", lambda norm: np.full_like(norm, 3e38)), "copy gives NaN or Inf"),
    ],
)
def test_a_damaged_checkpoint_gets_no_figure(llama, tmp_path, options, capsys, change, message):
    copy = unhashed_copy(llama[0], tmp_path)
    edit_tensors(copy, change)
    assert run(["eval", str(copy), "--source", str(llama[1]), *as_flags(options)]) in (1, 2)
    printed = capsys.readouterr()
    assert message in printed.err and "fp4mix verify" in printed.err and not printed.out


def test_bad_input_is_refused(llama, tiny, tmp_path, options):
    out, source = llama
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "binary").write_bytes(b"GGUF" + bytes(99))
    for arguments, changed, message in [
        ((source, source), {}, "takes it as unquantized"),
        ((out, out), {}, "already quantized"),
        ((out, tiny("mixtral")), {}, "was not made from tiny-mixtral"),
        ((out, tiny("llama", model_type="novel")), {}, "cannot be run"),
        (llama, {"text": tmp_path / "absent.txt"}, "does not exist"),
        (llama, {"text": tmp_path / "short.txt"}, "one chunk needs 64"),
        (llama, {"text": tmp_path / "binary"}, "is not text"),
        (llama, {"chunks": 0}, "chunks"),
        (llama, {"chunk_tokens": 8192}, "takes 4,096 tokens at most"),
        (llama, {"cache": tmp_path / "short.txt"}, "Give --cache another folder"),
        (llama, {"variant": "q8"}, "Choose from: vllm"),
        (llama, {"weight_only": True}, "weights_only"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate_checkpoint(*arguments, **options | changed)


@pytest.mark.slow
def test_the_default_text_is_llama_cpps_file(tmp_path, monkeypatch):
    import datasets

    config = {"config_name": text.DEFAULT_CONFIG, "data_files": [{"split": "test", "path": "t.jsonl"}]}
    card = f"---\nconfigs: {json.dumps([config])}\n---\n"
    (tmp_path / "wikitext").mkdir()
    (tmp_path / "wikitext" / "README.md").write_text(card)
    rows = ["", " = Title = \n", "", " A paragraph . \n"]
    (tmp_path / "wikitext" / "t.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    monkeypatch.setattr(text, "DEFAULT_DATASET", str(tmp_path / "wikitext"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    assert text.load_text(None).content == " \n = Title = \n \n A paragraph . \n"


@pytest.mark.slow
@pytest.mark.parametrize("offline", ["0", "1"])
def test_without_a_network_the_message_points_to_text(llama, tmp_path, offline):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unlistening.getsockname()[1]}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": offline,
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-m", "fp4mix", "eval", llama[0], "--source", llama[1]]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 2 and "--text FILE" in done.stderr and "Traceback" not in done.stderr


RANK = """
import json, sys
from fp4mix import evaluate_checkpoint
from fp4mix.evaluation import final_states

embed, shares = final_states.embed, []
final_states.embed = lambda *given: shares.append(len(given[2])) or embed(*given)
out, source, text = sys.argv[1:]
results = [evaluate_checkpoint(out, source, text=text, chunks=count, chunk_tokens=64) for count in (1, 5)]
print(json.dumps([shares, [result.quality.kld for result in results]]))
"""


@pytest.mark.slow
def test_two_processes_share_out_the_chunks(llama, options):
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    variables = os.environ | meeting | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", RANK, *llama, options["text"]]
    ranks = [
        subprocess.Popen(command, env=variables | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"
    ]
    try:
        first, second = (json.loads(rank.communicate(timeout=600)[0].splitlines()[-1]) for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert (first[0], second[0]) == ([1, 1, 3, 3], [2, 2])
    assert read_report(llama[0]).variants[0].quality.kld == first[1][1]
    alone = [evaluate_checkpoint(*llama, **options | {"chunks": count}).quality.kld for count in (1, 5)]
    assert first[1] == second[1] == pytest.approx(alone, rel=1e-4)
