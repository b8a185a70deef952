"""A source is what transformers would load, in one state, with every side file whole."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from gguf import GGUFReader

from fp4mix import (
    Fp4mixError,
    InputError,
    evaluate_checkpoint,
    export_model,
    plan_export,
    run_batch,
    verify_checkpoint,
)
from fp4mix.models.source import open_source
from tests.support.decode import read_tensors
from tests.support.exports import contents, copy_of, edit_json, write_samples

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
HEAD, EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
VLLM, GGUF = {"rounding": "max"}, {"rounding": "max", "recipe": "rocmfpx-q8"}
TARGETS = pytest.mark.parametrize("options", [VLLM, GGUF], ids=["vllm", "gguf"])


def weights(folder):
    return list((contents(folder, "*.safetensors") | contents(folder, "*.gguf")).values())


def exported(source, out, **options):
    return weights(export_model(source, out, **(options or VLLM)).output)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def at(stage, action):
    return lambda activity, _: activity.startswith(stage) and action()


def resave(path, change):
    from safetensors.torch import load, save

    path.write_bytes(save(change(load(path.read_bytes())), {"format": "pt"}))


def rename(path, change):
    resave(path, lambda tensors: {change(name): tensor for name, tensor in tensors.items()})


def gguf_of(source, out):
    [path] = export_model(source, out, recipe="gguf-nvfp4", rounding="max").output.glob("*.gguf")
    return GGUFReader(path)


def overwrite(path, other):
    shutil.copyfile(other, path)


def overwrite_keeping_times(path, other):
    before = path.stat()
    shutil.copyfile(other, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@TARGETS
@pytest.mark.parametrize(
    ("stage", "change"),
    [
        ("layer 2", overwrite),
        ("verifying", overwrite),
        ("layer 2", overwrite_keeping_times),
        ("layer 2", lambda path, _: cut(path)),
        ("layer 2", lambda path, _: path.unlink()),
    ],
)
def test_weights_that_change_stop_the_run_and_the_rerun_mends_it(tiny, tmp_path, options, stage, change):
    source, out, newer = copy_of(tiny("llama"), tmp_path), tmp_path / "out", tiny("llama", seed=1) / SINGLE
    with pytest.raises(InputError, match=f"{SINGLE} in source was written.*same command again"):
        export_model(source, out, progress=at(stage, lambda: change(source / SINGLE, newer)), **options)
    assert not out.exists()
    if contents(source).get(SINGLE) != newer.read_bytes():
        overwrite(source / SINGLE, newer)
    assert exported(source, out, **options) == exported(source, tmp_path / "clean", **options)


def test_a_gguf_source_that_changes_stops_the_run(tmp_path):
    from tests.support.gguf_samples import write_moe_source

    write_moe_source(source := tmp_path / "moe.gguf")
    rewrite = at("verifying", lambda: source.write_bytes(source.read_bytes()[:-4] + bytes(4)))
    with pytest.raises(InputError, match=r"moe\.gguf was written"):
        export_model(source, tmp_path / "out", progress=rewrite, **GGUF)
    assert export_model(source, tmp_path / "out", **GGUF).output.exists()


@TARGETS
@pytest.mark.parametrize("change", ["edited", "removed", "added"])
def test_a_side_file_that_changes_stops_the_run_and_costs_no_layer(tiny, tmp_path, options, change):
    source, out, seen = copy_of(tiny("llama"), tmp_path), tmp_path / "out", []
    name, action = {
        "edited": ("LICENSE", lambda: (source / "LICENSE").write_text("amended")),
        "removed": ("LICENSE", (source / "LICENSE").unlink),
        "added": ("special_tokens_map.json", lambda: (source / "special_tokens_map.json").write_text("{}")),
    }[change]
    with pytest.raises(InputError, match=f"{name} in source was written"):
        export_model(source, out, progress=at("layer 2", action), **options)
    assert not out.exists()
    export_model(source, out, progress=lambda activity, _: seen.append(activity), **options)
    assert seen == ["planning", "verifying"]
    assert contents(out, "LICENSE") == contents(source, "LICENSE")


def test_a_tokenizer_that_changes_drops_the_calibrated_layers(tiny, tmp_path):
    source, out = copy_of(tiny("llama"), tmp_path), tmp_path / "out"
    options = {"rounding": "weighted", "samples": 2, "seq_len": 32}

    def forget_merges():
        edit_json(source / "tokenizer.json", lambda tokenizer: tokenizer["model"]["merges"].clear())

    with pytest.raises(InputError, match=r"tokenizer\.json in source was written"):
        export_model(source, out, progress=at("layer 2", forget_merges), **options)
    assert exported(source, out, **options) == exported(source, tmp_path / "clean", **options)


def test_a_growing_log_stops_nothing_and_a_disk_that_comes_back_loses_nothing(tiny, tmp_path):
    source, out, seen = copy_of(tiny("llama"), tmp_path), tmp_path / "out", []
    with pytest.raises(OSError, match="source"):
        export_model(source, out, progress=at("layer 2", lambda: source.rename(tmp_path / "away")), **VLLM)
    (tmp_path / "away").rename(source)

    def log(activity, _):
        seen.append(activity)
        (source / "slurm-7.out").write_text(str(seen))

    export_model(source, out, progress=log, **VLLM)
    assert seen[1] == "layer 2 of 2"


def test_a_batch_whose_source_changes_is_mended_by_its_rerun(tiny, tmp_path):
    source, jobs = copy_of(tiny("llama"), tmp_path), tmp_path / "jobs.yaml"
    listed = [{"source": str(source), "output": name, **each} for name, each in (("a", VLLM), ("b", GGUF))]
    jobs.write_text(json.dumps({"jobs": listed}))
    swap = at("layer 2", lambda: overwrite(source / SINGLE, tiny("llama", seed=1) / SINGLE))
    assert [job.status for job in run_batch(jobs, progress=swap).jobs] == ["failed", "failed"]
    assert [job.status for job in run_batch(jobs).jobs] == ["done", "done"]
    assert weights(tmp_path / "a") == exported(source, tmp_path / "clean")


WRAPPERS = {
    "compiled": lambda name: f"_orig_mod.{name}",
    "distributed": lambda name: f"module.{name}",
    "both": lambda name: f"module._orig_mod.{name}",
    "a trainer's attribute": lambda name: f"model.{name}",
    "layer by layer": lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrappers_name_is_taken_off(tiny, tmp_path, wrapper):
    source = copy_of(tiny("llama"), tmp_path)
    rename(source / SINGLE, WRAPPERS[wrapper])
    result = export_model(source, tmp_path / "out", **VLLM)
    assert "becomes" in " ".join(result.warnings)
    ours, plain = (
        read_tensors(result.output),
        read_tensors(export_model(tiny("llama"), tmp_path / "plain", **VLLM).output),
    )
    assert {name: each.tobytes() for name, each in ours.items()} == {
        name: each.tobytes() for name, each in plain.items()
    }
    assert verify_checkpoint(result.output, source).ok


@pytest.mark.parametrize("kind", ["gemma4", "bolt"])
@pytest.mark.parametrize("prefix", ["", "model.", "base_model.model."])
def test_a_model_with_towers_loses_only_the_wrappers_name(tiny, tmp_path, kind, prefix):
    source = copy_of(tiny(kind, shards=1), tmp_path)
    (source / INDEX).unlink(missing_ok=True)
    names = []
    rename(source / SINGLE, lambda name: names.append(name) or prefix + name)
    assert open_source(source).checkpoint.tensors.keys() == {*names}


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.model", "configuration_llama.py"])
def test_an_empty_side_file_is_refused(tiny, tmp_path, name):
    source = copy_of(tiny("llama"), tmp_path)
    (source / name).write_bytes(b"")
    with pytest.raises(InputError, match=f"{name} in source .*it is empty"):
        export_model(source, tmp_path / "out", **VLLM)


def test_verify_finds_a_wrappers_name_and_a_cut_tokenizer(tiny, tmp_path):
    out = export_model(tiny("llama"), tmp_path / "out", **VLLM).output
    (out / "fp4mix-manifest.json").unlink()
    rename(next(out.glob("*.safetensors")), WRAPPERS["compiled"])
    for name in (INDEX, "config.json", "hf_quant_config.json"):
        text = (out / name).read_text()
        (out / name).write_text(
            text.replace('"model.', '"_orig_mod.model.').replace('"lm_', '"_orig_mod.lm_')
        )
    cut(out / "tokenizer.json")
    problems = " ".join(verify_checkpoint(out).problems)
    assert "vLLM looks for lm_head.weight" in problems
    assert "tokenizer.json in out is cut short" in problems


@pytest.mark.parametrize(
    ("kind", "name", "options"),
    [
        ("llama", "tokenizer.json", VLLM),
        ("llama", "generation_config.json", VLLM),
        ("llama", "chat_template.jinja", VLLM),
        ("llama", "chat_template.jinja", GGUF),
        ("bolt", "preprocessor_config.json", VLLM | {"recipe": "mlp-nvfp4"}),
    ],
)
def test_a_side_file_that_is_cut_short_is_refused(tiny, tmp_path, kind, name, options):
    source = copy_of(tiny(kind), tmp_path)
    cut(source / name)
    with pytest.raises(InputError, match=f"{name} in source is cut short"):
        export_model(source, tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_templates_with_transformers_own_tags_pass_and_a_linked_folder_of_them_travels(tiny, tmp_path):
    source, template = (
        copy_of(tiny("llama"), tmp_path),
        b"{% for m in messages %}{%- generation %}x{% endgeneration %}{% break %}{% endfor %}",
    )
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates" / "tools.jinja").write_bytes(template)
    (source / "additional_chat_templates").symlink_to(tmp_path / "templates")
    out = export_model(source, tmp_path / "out", **VLLM).output
    assert contents(out)["additional_chat_templates/tools.jinja"] == template


@pytest.mark.parametrize("layout", ["sharded, then whole", "whole, then sharded", "named by the config"])
def test_the_weights_are_those_that_transformers_loads(tiny, tmp_path, layout):
    source = copy_of(tiny("llama"), tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    if layout == "named by the config":
        overwrite(source / "tuned.safetensors", tiny("llama", seed=1) / SINGLE)
        edit_json(
            source / "config.json", lambda config: config.update(transformers_weights="tuned.safetensors")
        )
    else:
        load(tiny("llama", seed=1)).save_pretrained(source, max_shard_size="100KB")
    if layout == "sharded, then whole":
        load(tiny("llama", seed=2)).save_pretrained(source)
    out = export_model(source, tmp_path / "out", **VLLM).output
    assert np.array_equal(
        read_tensors(out)[HEAD].astype(np.float32), load(source).lm_head.weight.detach().float()
    )
    assert "transformers_weights" not in (out / "config.json").read_text()
    assert verify_checkpoint(out, source).ok


@pytest.mark.parametrize("layout", ["beside the weights", "alone", "within the weights"])
def test_an_adapter_is_named(tiny, tmp_path, layout):
    source = copy_of(tiny("llama"), tmp_path)
    if layout == "within the weights":
        rename(
            source / SINGLE, lambda name: "base_model.model." + name.replace("q_proj", "q_proj.base_layer")
        )
    else:
        (source / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    if layout == "alone":
        (source / "config.json").unlink()
    with pytest.raises(InputError, match=r"adapter.*merge_and_unload"):
        plan_export(source)


def test_training_data_stays_behind_and_unknown_files_are_named(tiny, tmp_path):
    source = copy_of(tiny("llama"), tmp_path)
    (source / "data").mkdir()
    for name in ("train.jsonl", "data/patients.csv.gz", "prompts.txt"):
        (source / name).write_text("private")
    result = export_model(source, tmp_path / "out", **VLLM)
    assert [name for name, data in contents(result.output).items() if data == b"private"] == ["prompts.txt"]
    behind, copied = result.warnings
    assert "stay behind: data/patients.csv.gz, train.jsonl." in behind
    assert "would publish them: prompts.txt." in copied


ADDED = {
    "in the settings": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "384": {"content": "<|end|>", "special": True},
                "387": {"content": "<tool>", "special": False},
            },
            "eos_token": "<|end|>",
        }
    },
    "by role alone": {"tokenizer_config.json": {"eos_token": "<|end|>", "extra_special_tokens": ["<a>"]}},
    "in older files": {
        "added_tokens.json": {"<tool>": 385, "<|end|>": 384},
        "special_tokens_map.json": {"eos_token": {"content": "<|end|>"}},
    },
}


@pytest.mark.parametrize("place", ADDED)
def test_a_gguf_has_the_tokens_and_the_template_that_transformers_has(tiny, tmp_path, place):
    source = copy_of(tiny("llama", vocab_size=392), tmp_path)
    edit_json(source / "tokenizer_config.json", lambda settings: settings.update(chat_template="outdated"))
    for name, fields in ADDED[place].items():
        before = json.loads(contents(source).get(name, "{}"))
        (source / name).write_text(json.dumps(before | fields))
    theirs, fields = (
        transformers.AutoTokenizer.from_pretrained(source),
        gguf_of(source, tmp_path / "out").fields,
    )
    tokens, kinds = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    assert tokens[:387] == [*theirs.convert_ids_to_tokens(list(range(len(theirs)))), "[PAD386]"]
    assert [kind == 3 for kind in kinds[384:386]] == [
        theirs.added_tokens_decoder[n].special for n in (384, 385)
    ]
    assert fields["tokenizer.ggml.eos_token_id"].contents() == theirs.eos_token_id == 384
    assert fields["tokenizer.chat_template"].contents() == theirs.chat_template


def tied_with_head(tiny, folder, changed_rows):
    def add_head(tensors):
        head = tensors[EMBEDDINGS].clone()
        head[changed_rows] *= -1
        return tensors | {HEAD: head}

    source = copy_of(tiny("llama", tie_word_embeddings=True), folder)
    resave(source / SINGLE, add_head)
    return source


def test_a_stored_head_that_differs_is_scored_as_transformers_runs_it(tiny, tmp_path):
    source, text = tied_with_head(tiny, tmp_path, slice(None)), tmp_path / "text.txt"
    text.write_text("the rain in these nations is rather thin on the horses " * 4)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(source).encode(text.read_text())[:32]])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(ids).logits
    expected = torch.nn.functional.cross_entropy(logits[0, 16:-1], ids[0, 17:]).exp().item()
    for name, options in {
        "vllm": VLLM,
        "gguf": GGUF | write_samples(tmp_path) | {"rounding": "gptq"},
    }.items():
        out = export_model(source, tmp_path / name, **options).output
        quality = evaluate_checkpoint(out, source, text=text, chunks=1, chunk_tokens=32).quality
        assert quality.source_perplexity == pytest.approx(expected, rel=1e-3)
        assert quality.kld < 0.1
        assert verify_checkpoint(out, source).ok
    resave(next((tmp_path / "vllm").glob("*.safetensors")), lambda tensors: tensors | {HEAD: -tensors[HEAD]})
    assert (
        evaluate_checkpoint(tmp_path / "vllm", source, text=text, chunks=1, chunk_tokens=32).quality.kld > 0.5
    )


@pytest.mark.parametrize("rows", [[], [200]], ids=["a copy", "one row differs"])
def test_a_gguf_keeps_a_stored_head_unless_it_is_a_copy(tiny, tmp_path, rows):
    file = gguf_of(tied_with_head(tiny, tmp_path, rows), tmp_path / "out")
    assert ("output.weight" in [tensor.name for tensor in file.tensors]) == bool(rows)


def test_a_head_on_the_hub_is_sampled_by_plan_and_compared_whole_by_export(tiny, hub, tmp_path):
    hub.publish("acme/other", tied_with_head(tiny, tmp_path / "other", slice(None)))
    assert "stored head is used" in " ".join(plan_export("acme/other").warnings)
    assert not list(tmp_path.glob("hf-home/**/*.safetensors"))
    hub.publish("acme/near", tied_with_head(tiny, tmp_path / "near", [200]))
    with pytest.raises(InputError, match="differs from its embeddings"):
        export_model("acme/near", tmp_path / "out", **GGUF)
    assert "stored head is used" in " ".join(export_model("acme/near", tmp_path / "out", **GGUF).warnings)


def test_tied_embeddings_that_are_stored_as_the_head_are_found(tiny, tmp_path):
    plain = tiny("llama", tie_word_embeddings=True)
    source = copy_of(plain, tmp_path)
    rename(source / SINGLE, lambda name: HEAD if name == EMBEDDINGS else name)
    stored = read_tensors(export_model(source, tmp_path / "out", **VLLM).output)
    assert stored[EMBEDDINGS].tobytes() == read_tensors(plain)[EMBEDDINGS].tobytes()


@pytest.mark.parametrize("stream", [False, True])
def test_a_rate_limit_during_a_rerun_loses_no_file(tiny, hub, tmp_path, stream):
    hub.publish("acme/tiny", tiny("llama"))
    out, options = tmp_path / "out", VLLM | {"stream_download": stream}
    for name in ("config.json", SINGLE):
        transformers.utils.cached_file("acme/tiny", name)
    plan_export("acme/tiny", **options)
    for method in ("GET", "HEAD"):
        hub.fail(method, "", 429)
    with pytest.raises(Fp4mixError, match="rate limit"):
        export_model("acme/tiny", out, **options)
    assert not out.exists()
    hub.faults.clear()
    export_model("acme/tiny", out, **options)
    assert contents(out, "*.jinja") == contents(tiny("llama"), "*.jinja")


@pytest.mark.parametrize("filled_by", ["an export", "hf download"])
def test_a_whole_cache_outlasts_an_outage(tiny, hub, tmp_path, filled_by):
    from huggingface_hub import snapshot_download

    hub.publish("acme/tiny", tiny("llama"))
    if filled_by == "hf download":
        snapshot_download("acme/tiny")
    else:
        export_model("acme/tiny", tmp_path / "first", **VLLM)
    for method in ("GET", "HEAD"):
        hub.fail(method, "", 503)
    offline = contents(export_model("acme/tiny", tmp_path / "offline", **VLLM).output)
    hub.faults.clear()
    assert offline == contents(export_model("acme/tiny", tmp_path / "online", **VLLM).output)


def test_a_hub_sources_cut_tokenizer_is_refused_before_any_layer(tiny, hub, tmp_path):
    hub.publish("acme/tiny", contents(tiny("llama")) | {"tokenizer.json": b'{"version": '})
    with pytest.raises(InputError, match=r"tokenizer\.json in acme/tiny is cut short"):
        export_model("acme/tiny", tmp_path / "out", progress=at("layer", pytest.fail), **VLLM)
