"""transformers' image processor needs torchvision, which vLLM's environment has."""

import io

import numpy as np
import pytest
from PIL import Image

from fp4mix.calibration.data.image_inputs import image_layout
from fp4mix.calibration.data.samples import load_samples
from fp4mix.checkpoint.source import open_checkpoint, open_store
from fp4mix.recipes.schema import CalibrationSettings
from tests.support.bolt_headers import bolt_config

pytestmark = pytest.mark.serving


def noise(width, height, mode="RGB"):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels).convert(mode)


def encoded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize("tokens", [256, 512, 3328])
@pytest.mark.parametrize(
    ("width", "height", "mode"),
    [(640, 480, "RGB"), (512, 512, "RGBA"), (37, 91, "L"), (1999, 310, "P"), (1000, 1500, "RGB")],
)
def test_patches_are_the_processors_at_bolts_settings(tmp_path, width, height, mode, tokens):
    import torch
    from transformers import NemotronH_Omni_Reasoning_V3ImageProcessor

    image, layout = noise(width, height, mode), image_layout(open_store(tmp_path), bolt_config())
    theirs = NemotronH_Omni_Reasoning_V3ImageProcessor(max_num_patches=4 * tokens)(image, return_tensors="pt")
    picture = layout.picture(encoded(image), tokens, "row")
    assert [list(picture.grid)] == theirs["image_grid_hw"].tolist()
    torch.testing.assert_close(layout.patches(picture), theirs["pixel_values"], rtol=0, atol=1e-5)


def test_tokens_are_the_processors(tiny, tmp_path):
    import transformers

    source, images = tiny("bolt"), [noise(70, 40), noise(300, 500)]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    text = "Compare <image> with <image>, please."
    (tmp_path / "rows.json").write_text(f'{{"text": "{text}", "images": ["0.png", "1.png"]}}')
    checkpoint = open_checkpoint(open_store(source))
    (sample,) = load_samples(
        CalibrationSettings(data=tmp_path / "rows.json"), checkpoint.store, checkpoint.config
    )
    processor = transformers.NemotronH_Omni_Reasoning_V3Processor(
        transformers.NemotronH_Omni_Reasoning_V3ImageProcessor.from_pretrained(source),
        transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(),
        transformers.TokenizersBackend.from_pretrained(source),
        transformers.Wav2Vec2FeatureExtractor(),
    )
    assert [sample.input_ids.tolist()] == processor(images=images, text=text)["input_ids"]
