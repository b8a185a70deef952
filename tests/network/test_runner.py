"""What the generic runner adds: its guard, what layers hand on, and the features on families without code."""

import json

import numpy as np
import pytest
import torch

from fp4mix import InputError, evaluate_checkpoint, export_model
from fp4mix.models.source import open_source
from fp4mix.network import attention, trace
from fp4mix.network.guard import guard
from fp4mix.network.loader import Loader
from fp4mix.network.runner import Runner
from tests.network.test_zoo import TEXT, TOKENS, judge
from tests.support import published, zoo
from tests.support.exports import as_flags, contents, write_recipe, write_samples
from tests.support.ranks import two_ranks

CPU = torch.device("cpu")


def swap_gate_and_up(monkeypatch):
    expert = trace.Expert
    monkeypatch.setattr(trace, "Expert", lambda ups, down: expert(ups[::-1], down))


def route_by_other_samples(monkeypatch):
    from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter

    route = MixtralTopKRouter.forward
    monkeypatch.setattr(MixtralTopKRouter, "forward", lambda self, rows: route(self, rows - rows.mean(0)))


def weaken_attention(monkeypatch):
    attend = attention.scaled_dot_product_attention
    monkeypatch.setattr(attention, "scaled_dot_product_attention", lambda *a, **k: attend(*a, **k) * 0.995)


@pytest.mark.parametrize(
    ("plant", "what"),
    [
        (swap_gate_and_up, "sum of the experts"),
        (route_by_other_samples, "weighting"),
        (weaken_attention, r"input of \S+o_proj"),
    ],
)
def test_a_layer_that_streams_wrongly_is_refused_with_a_remedy_that_works(
    tiny, tmp_path, monkeypatch, plant, what
):
    source, out, message = tiny("mixtral"), tmp_path / "out", rf"model\.layers\.0\.\* .* another {what}"
    plant(monkeypatch)
    with pytest.raises(InputError, match=rf"{message}.*--recipe mlp-nvfp4 --rounding search"):
        export_model(source, out, **write_samples(tmp_path))
    with pytest.raises(InputError, match=message):
        export_model(source, out, target_size="600kB", **write_samples(tmp_path))
    assert not list(tmp_path.glob("out*"))
    export_model(source, out, recipe="mlp-nvfp4", rounding="search")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        evaluate_checkpoint(out, source, text=tmp_path / "text.txt", chunks=1, chunk_tokens=16)


def test_work_between_layers_that_the_stream_does_not_carry_is_refused(tiny, tmp_path, monkeypatch):
    from transformers.modeling_outputs import BaseModelOutputWithPast
    from transformers.models.llama.modeling_llama import LlamaModel

    def forward(self, input_ids, **_):
        outputs = [self.embed_tokens(input_ids)]
        angles = self.rotary_emb(outputs[0], torch.arange(input_ids.shape[1])[None])
        for layer in self.layers:
            outputs.append(layer(sum(outputs[-2:]), position_embeddings=angles))
        return BaseModelOutputWithPast(last_hidden_state=self.norm(outputs[-1]))

    monkeypatch.setattr(LlamaModel, "forward", forward)
    with pytest.raises(InputError, match=r"model\.layers\.2\.\* .* another input"):
        export_model(tiny("llama", num_hidden_layers=3), tmp_path / "out", **write_samples(tmp_path))


@pytest.mark.parametrize(
    ("kind", "gains"),
    [
        ("llama", [1, 1, 1]),
        ("granitemoe", [0.5, 0.5, 1]),
        # A gate follows the shared expert, and norms follow Gemma's branches.
        ("qwen2_moe", [1, 1, 1]),
        ("gemma4", []),
    ],
)
@torch.no_grad()
def test_residual_gains_are_measured(tiny, kind, gains):
    model = open_source(tiny(kind))
    found = guard(Runner(model, CPU), Loader(model, CPU), 0)
    assert sorted(gain / found["hidden"] for gain in found.values() if len(found) > 1) == pytest.approx(gains)


def test_a_quantized_matrix_that_transformers_runs_in_its_own_way_is_refused(tiny, tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    def forward(self, rows):
        return (self.act_fn(self.gate_proj(rows)) * self.up_proj(rows)) @ self.down_proj.weight.T

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    with pytest.raises(InputError, match=r"cannot see the inputs of model\.layers\.0\.mlp\.down_proj"):
        export_model(tiny("llama"), tmp_path / "out", **write_samples(tmp_path))


def test_stored_tensors_that_shape_the_angles_reach_every_layer(tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    def store_the_frequencies(self, *arguments, build=LlamaRotaryEmbedding.__init__, **options):
        build(self, *arguments, **options)
        self._non_persistent_buffers_set.remove("inv_freq")

    monkeypatch.setattr(LlamaRotaryEmbedding, "__init__", store_the_frequencies)
    judge(zoo.build("llama", tmp_path / "source"), tmp_path, monkeypatch)


def test_a_norm_that_feeds_a_finished_branch_still_runs_for_its_other_uses(tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    def add_to_the_normed_stream(self, rows, **arguments):
        rows = self.input_layernorm(rows)
        rows = self.post_attention_layernorm(self.self_attn(hidden_states=rows, **arguments)[0] + rows)
        return self.mlp(rows) + rows

    monkeypatch.setattr(LlamaDecoderLayer, "forward", add_to_the_normed_stream)
    source = zoo.build("llama", tmp_path / "source")
    assert sum(bool(step.feeder) for step in Runner(open_source(source), CPU).traces[0].steps) == 2
    judge(source, tmp_path, monkeypatch)


@pytest.mark.parametrize("into", ["stream", "branch"])
def test_a_layer_that_adds_in_place_is_given_copies(tmp_path, monkeypatch, into):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    def add_in_place(self, rows, **arguments):
        branch = self.self_attn(hidden_states=self.input_layernorm(rows), **arguments)[0]
        rows = rows.add_(branch) if into == "stream" else branch.add_(rows)
        return rows + self.mlp(self.post_attention_layernorm(rows))

    monkeypatch.setattr(LlamaDecoderLayer, "forward", add_in_place)
    judge(zoo.build("llama", tmp_path / "source"), tmp_path, monkeypatch)


def test_a_layer_that_adds_in_place_only_on_long_samples_is_refused(tiny, tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer

    def add_by_length(self, rows, **arguments):
        branch = self.self_attn(hidden_states=self.input_layernorm(rows), **arguments)[0]
        rows = rows.add_(branch) if rows.shape[1] > 16 else rows + branch
        # One norm serves twice, so it may not be put off.
        return rows + self.mlp(self.input_layernorm(rows))

    monkeypatch.setattr(LlamaDecoderLayer, "forward", add_by_length)
    export_model(tiny("llama"), tmp_path / "short", **write_samples(tmp_path, [TOKENS[-1]]))
    with pytest.raises(InputError, match=r"model\.layers\.0 writes into its inputs"):
        export_model(tiny("llama"), tmp_path / "out", **write_samples(tmp_path))


@pytest.mark.parametrize("kind", ["llama", "bolt"])
def test_a_caller_may_be_in_inference_mode(tiny, tmp_path, kind):
    source, options = tiny(kind), write_samples(tmp_path)
    with torch.inference_mode():
        inside = export_model(source, tmp_path / "inside", **options).output
    outside = export_model(source, tmp_path / "outside", **options).output
    assert contents(inside, "*.safetensors") == contents(outside, "*.safetensors")


def test_keys_that_calibration_cannot_see_are_refused_with_the_remedy(tmp_path):
    source, options = zoo.build("xglm", tmp_path / "source"), write_samples(tmp_path)
    recipe = write_recipe(tmp_path, ("*.fc?", "fp8"), kv_cache="fp8")
    with pytest.raises(InputError, match=r"the keys of model\.layers\.0.*Give `kv_cache` the format bf16"):
        export_model(source, tmp_path / "out", recipe=recipe, **options)
    export_model(source, tmp_path / "out", recipe=write_recipe(tmp_path, ("*.fc?", "fp8")), **options)


@pytest.mark.parametrize("name", ["granitemoehybrid", pytest.param("mamba2", marks=pytest.mark.slow)])
def test_mamba_in_segments_is_mamba_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fp4mix.network.adapters._SEGMENT_TOKENS", 26)
    judge(zoo.build(name, tmp_path / "source"), tmp_path, monkeypatch)


# Top-k indices, four residual streams with token ids, and a stack of experts after linear attention.
CARRIERS = ["glm_moe_dsa", "deepseek_v4", "qwen3_5_moe"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CARRIERS)
def test_what_layers_hand_on_survives_a_resume(tmp_path, name):
    source, options = published.build(name, tmp_path / "source"), write_samples(tmp_path, TOKENS)
    whole, stages = export_model(source, tmp_path / "whole", **options).output, []

    def interrupt(activity, finished):
        if activity.startswith("layer 3"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export_model(source, tmp_path / "out", progress=interrupt, **options)
    out = export_model(source, tmp_path / "out", progress=lambda stage, _: stages.append(stage), **options)
    assert "embeddings" not in stages
    assert contents(out.output, "*.safetensors") == contents(whole, "*.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CARRIERS, "llama4", "minimax_m3_vl"])
def test_a_budget_measures_every_group(tmp_path, name):
    source = (published if name in published.FAMILIES else zoo).build(name, tmp_path / "source")
    size = int(0.8 * (source / "model.safetensors").stat().st_size)
    options = {"target_size": size, "rounding": "search"} | write_samples(tmp_path, TOKENS)
    out = export_model(source, tmp_path / "out", **options).output
    measured = json.loads((out / "fp4mix-sensitivity.json").read_text())["kld"]
    # No gradient passes through the choice of positions.
    silent = [group for group, klds in measured.items() if not min(klds.values()) > 0]
    assert len(measured) > 8 and [group for group in silent if "indexer" not in group] == []


@pytest.mark.slow
def test_two_ranks_find_the_same_scales(tmp_path):
    from tests.support.decode import read_tensors

    source = published.build("glm_moe_dsa", tmp_path / "source")
    options = {"recipe": write_recipe(tmp_path, ("*", "fp8"))} | write_samples(tmp_path, TOKENS)
    alone = read_tensors(export_model(source, tmp_path / "alone", **options).output)
    results = two_ranks("export", source, tmp_path / "two", *as_flags(options))
    assert [status for *_, status in results] == [0, 0], results
    together = read_tensors(tmp_path / "two")
    scales = [name for name in alone if name.endswith("input_scale")]
    assert scales and all(np.isclose(together[name], alone[name], rtol=1e-4) for name in scales)
