import base64
import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fp4mix
from fp4mix.calibration.data.images import ImageEmbedder
from fp4mix.calibration.data.samples import load_samples
from fp4mix.checkpoint.source import open_checkpoint, open_store
from fp4mix.errors import InputError
from fp4mix.recipes.schema import CalibrationSettings
from tests.support import bolt_headers, tiny_models
from tests.support.decode import read_tensors

IMAGE, OPEN, CLOSE = 18, 19, 20
ASK = {"role": "user", "content": "What is this?"}
ANSWER = {"role": "assistant", "content": "Noise, mostly."}


def png(width=70, height=40):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@pytest.fixture
def load(tiny, tmp_path):
    (tmp_path / "café one.png").write_bytes(png())
    (tmp_path / "two.png").write_bytes(png(33, 90))

    def load(*rows, source=None, data=None, seq_len=128):
        path = tmp_path / "rows.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        checkpoint = open_checkpoint(open_store(source or tiny("bolt")))
        settings = CalibrationSettings(data=data or path, samples=8, seq_len=seq_len)
        return load_samples(settings, checkpoint.store, checkpoint.config)

    return load


def add_final_norm(tensors):
    for part in ("weight", "bias"):
        tensors[f"vision_projector.vision_final_layernorm.{part}"] = np.linspace(0.5, 2, 32, dtype=np.float32)


def whole_model(folder):
    """transformers loads the files itself, once the config no longer names the puzzle variant."""
    config = json.loads((folder / "config.json").read_text())
    text = config["llm_config"]
    for key in ("block_configs", "mtp_block_configs", "auto_map", "time_step_limit", "num_local_experts"):
        del text[key]
    text |= {"model_type": "nemotron_h"}
    config = transformers.NemotronH_Omni_Reasoning_V3_Config(**config)
    return transformers.NemotronH_Omni_Reasoning_V3.from_pretrained(
        folder, config=config, dtype=torch.float32
    )


@pytest.mark.parametrize("mtp", [False, True])
def test_merged_embeddings_are_those_of_transformers_whole_model(tiny, load, mtp):
    source = tiny(
        "bolt",
        mtp=mtp,
        edit=add_final_norm if mtp else None,
        **bolt_headers.block_settings("M*", "", top_k=2),
    )
    turn = {"role": "user", "content": "Compare <image> with <image>."}
    (sample,) = load({"messages": [turn, ANSWER], "images": ["café one.png", "two.png"]}, source=source)
    embedder = ImageEmbedder(open_checkpoint(open_store(source)))
    model, ids, seen = whole_model(source), torch.from_numpy(sample.input_ids), {}
    model.language_model.register_forward_pre_hook(
        lambda _, args, named: seen.update(named), with_kwargs=True
    )
    with torch.no_grad():
        model(
            input_ids=ids[None],
            pixel_values=torch.cat([embedder.layout.patches(image) for image in sample.images]),
            image_grid_hw=torch.tensor([image.grid for image in sample.images]),
            use_cache=False,
        )
        plain = model.get_input_embeddings()(ids)
    torch.testing.assert_close(embedder.merge(sample, plain), seen["inputs_embeds"][0], rtol=1e-4, atol=1e-5)
    assert (seen["inputs_embeds"][0] != plain).any(dim=1).tolist() == (ids == IMAGE).tolist()


def test_an_exports_input_scale_comes_from_the_images(tiny, load, tmp_path):
    source = tiny("bolt", **bolt_headers.block_settings("M*", "", top_k=2))
    (sample,) = load({"text": "<image>", "image": "two.png"}, source=source)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("version: 1\nrules: [{match: '*.mixer.out_proj', format: fp8}]\nrounding: max")
    fp4mix.export_model(source, tmp_path / "out", recipe=recipe, calib=tmp_path / "rows.jsonl", seq_len=128)
    scale = read_tensors(tmp_path / "out")["language_model.backbone.layers.0.mixer.out_proj.input_scale"]

    model, largest, ids = whole_model(source), [], torch.from_numpy(sample.input_ids)[None]
    projection = model.language_model.model.layers[0].mixer.out_proj
    projection.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max().item() / 448))
    (image,) = sample.images
    pixels = ImageEmbedder(open_checkpoint(open_store(source))).layout.patches(image)
    model(input_ids=ids, pixel_values=pixels, image_grid_hw=torch.tensor([image.grid]), use_cache=False)
    model(input_ids=ids, use_cache=False)
    assert float(scale) == pytest.approx(largest[0], rel=1e-3)
    assert float(scale) != pytest.approx(largest[1], rel=1e-2)


def test_every_way_to_give_an_image_gives_the_same_sample(load, tmp_path):
    import datasets

    def parts(image):
        return {
            "messages": [
                {"role": "user", "content": [image, {"type": "text", "text": ASK["content"]}]},
                ANSWER,
            ]
        }

    uri = "data:image/png;base64," + base64.b64encode(png()).decode()
    llava = [
        {"from": "human", "value": "<image>\nWhat is this?"},
        {"from": "gpt", "value": ANSWER["content"]},
    ]
    rows = [
        {"messages": [ASK, ANSWER], "image": "café one.png"},
        {"conversations": llava, "image": str(tmp_path / "café one.png")},
        parts({"type": "image", "image": "café one.png"}),
        parts({"type": "image_url", "image_url": {"url": uri}}),
        parts({"type": "image"}) | {"images": ["café one.png"]},
    ]
    table = datasets.Dataset.from_dict(
        {"messages": [[ASK, ANSWER]], "image": [{"bytes": png(), "path": None}]}
    )
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "set" / "train.parquet")
    results = [load(row) for row in rows]
    results += [load(data=tmp_path / "set"), load(data=tmp_path / "set" / "train.parquet")]
    assert len({samples.digest for samples in results}) == 1
    (sample,) = results[0]
    assert sample.images[0].grid == (4, 6)
    assert str([OPEN, *[IMAGE] * 6, CLOSE])[1:-1] in str(sample.input_ids.tolist())


def test_the_digest_sees_the_pixels(load, tmp_path):
    row = {"text": "A picture.", "image": "two.png"}
    before = load(row).digest
    Image.open(tmp_path / "two.png").rotate(180).save(tmp_path / "two.png")
    assert load(row).digest != before


def test_images_shrink_to_leave_room_for_text_and_are_never_cut(load, tmp_path):
    (tmp_path / "big.png").write_bytes(png(400, 400))
    (sample,) = load({"text": "word " * 100, "image": "big.png"}, seq_len=16)
    assert len(sample.input_ids) == 16
    assert 0 < (sample.input_ids == IMAGE).sum() <= 8
    late = load({"text": "word " * 100 + "<image> and more", "image": "big.png"}, seq_len=16)
    assert late[0].input_ids[-1] == CLOSE
    assert any("longer than 16" in warning for warning in late.warnings)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "image": "absent.png"}, "line 1: the image .*absent.png cannot be read"),
        ({"text": "a", "image": "rows.jsonl"}, "line 1: the image .* cannot be read"),
        ({"text": "a", "image": "http://127.0.0.1/a.png"}, "is not fetched"),
        ({"text": "<image> <image>", "image": "two.png"}, "1 images and 2 places"),
        ({"caption": "a", "image": "two.png"}, "only: caption, image"),
        ({"input_ids": [1, 2], "image": "two.png"}, "needs `text` or `messages`"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "an image part, but no image"),
    ],
)
def test_bad_image_rows_are_named(load, row, message):
    with pytest.raises(InputError, match=message):
        load(row)


def test_one_missing_image_among_several_is_counted(load):
    good = {"text": "a", "image": "two.png"}
    found = load(good, {"text": "a", "image": "absent.png"}, good)
    assert len(found) == 2 and "1 broken, the first at rows.jsonl, line 2" in found.warnings[0]


def test_an_image_beyond_the_models_positions_is_refused(load):
    with pytest.raises(InputError, match=r"line 1: this row is [\d,]+ tokens, but the model has"):
        load({"text": "1" * 5000 + "<image>", "image": "two.png"})


@pytest.mark.parametrize("name", ["set", "zipped", "zipped/set.zip"])
def test_a_folder_of_images_with_captions_gives_the_same_samples(load, tmp_path, name):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "two.png").write_bytes(png(33, 90))
    (tmp_path / "set" / "metadata.jsonl").write_text('{"file_name": "two.png", "text": "Noise."}')
    for note in ("LICENSE.txt", "notes.txt"):
        (tmp_path / "set" / note).write_text("Not data.")
    shutil.make_archive(tmp_path / "zipped" / "set", "zip", tmp_path / "set")
    assert load(data=tmp_path / name).digest == load({"text": "Noise.", "image": "two.png"}).digest


def test_a_text_model_refuses_images(load, tiny):
    with pytest.raises(InputError, match=r"`llama` model\. Use data without images"):
        load({"text": "a", "image": "two.png"}, source=tiny("llama"))


def test_a_tower_with_a_missing_tensor_is_refused(tmp_path):
    source = tiny_models.build("bolt", tmp_path / "bolt", edit=lambda tensors: tensors.pop("mlp1.3.weight"))
    with pytest.raises(InputError, match=r"multi_modal_projector\.linear_2"):
        ImageEmbedder(open_checkpoint(open_store(source)))
