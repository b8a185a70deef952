"""Images as the patches and placeholder tokens of Nemotron's vision wrapper.

transformers' processor for it cannot be imported without torchvision, which no other part needs. A test holds
this module to that processor's tokens and pixels.
"""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fp4mix.calibration.data.fields import ImageSource
from fp4mix.calibration.data.messages import IMAGE_MARK
from fp4mix.calibration.data.rows import BrokenRowError
from fp4mix.calibration.data.tokenizer import read_settings
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor

MAX_IMAGE_PIXELS = 64_000_000

_WRAPPER = "NemotronH_Omni_Reasoning_V3"


@dataclass(frozen=True)
class Picture:
    # The image file's bytes.
    data: bytes = field(repr=False)
    # The rows and columns of patches that it is resized to.
    grid: tuple[int, int]


@dataclass(frozen=True)
class ImageLayout:
    token_id: int
    patch_size: int
    # A square of this many patches a side becomes one token.
    merge: int
    min_patches: int
    max_patches: int
    mean: Sequence[float]
    deviation: Sequence[float]

    def picture(self, source: ImageSource, token_budget: int, where: str) -> Picture:
        """Decodes the image once, so that a damaged one is found before any long work."""
        name = f"the image {source}" if isinstance(source, Path) else "an image"
        try:
            data = source.read_bytes() if isinstance(source, Path) else source
            width, height = _decode(data).size
        except Exception as error:  # Pillow's decoders raise many kinds.
            cause = getattr(error, "strerror", None) or str(error).partition(" <")[0]
            raise BrokenRowError(
                where, f"{name} cannot be read ({cause}). Replace it, or drop the row."
            ) from None
        most = max(self.min_patches, min(self.max_patches, token_budget * self.merge**2))
        return Picture(data, self._grid(height, width, most))

    def token_count(self, picture: Picture) -> int:
        return math.prod(picture.grid) // self.merge**2

    def placeholder(self, tokens: int) -> str:
        return f"<img>{IMAGE_MARK * tokens}</img>"

    def patches(self, picture: Picture) -> Tensor:
        """Normalised F32 pixels, as [patches, 3 x patch size x patch size]."""
        import torch

        (rows, columns), side = picture.grid, self.patch_size
        pixels = torch.from_numpy(np.array(_decode(picture.data))).permute(2, 0, 1).float()
        size = (rows * side, columns * side)
        pixels = torch.nn.functional.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0] / 255
        pixels = (pixels - torch.tensor(self.mean)[:, None, None]) / torch.tensor(self.deviation)[
            :, None, None
        ]
        return pixels.reshape(3, rows, side, columns, side).permute(1, 3, 0, 2, 4).reshape(rows * columns, -1)

    def _grid(self, height: int, width: int, most: int) -> tuple[int, int]:
        sides = [round(length / self.patch_size + 0.5) for length in (height, width)]
        shrink = min(math.sqrt(most / math.prod(sides)), 1.0)
        sides = [max(1, math.floor(side * shrink)) for side in sides]
        if math.prod(sides) < self.min_patches < most:
            grow = math.sqrt(self.min_patches / math.prod(sides))
            sides = [math.ceil(side * grow) for side in sides]
        for axis in (0, 1):
            up, down = sides[axis] + -sides[axis] % self.merge, sides[axis] - sides[axis] % self.merge
            sides[axis] = up if up * sides[1 - axis] <= most else max(self.merge, down)
        return sides[0], sides[1]


def image_layout(store: FileStore, config: Mapping[str, Any]) -> ImageLayout:
    if config.get("model_type") != "nemotron_h_omni" and _WRAPPER not in (config.get("architectures") or ()):
        raise InputError(
            f"The calibration data has images, which fp4mix can give only to Nemotron's vision wrapper, and "
            f"{store.label} is a `{config.get('model_type')}` model. Use data without images."
        )
    settings = {**config.get("vision_config", {}), **config}
    settings |= read_settings(store, "preprocessor_config.json")
    settings |= read_settings(store, "processor_config.json").get("image_processor", {})

    def setting(*names: str) -> Any:
        for name in names:
            if settings.get(name) is not None:
                return settings[name]
        raise InputError(
            f"{store.label} gives no `{names[0]}` for its images. Restore its processor's files."
        )

    return ImageLayout(
        token_id=setting("image_token_id", "img_context_token_id"),
        patch_size=setting("patch_size"),
        merge=round(1 / setting("downsample_ratio")),
        min_patches=setting("min_num_patches"),
        # Zero stands for no limit.
        max_patches=setting("max_num_patches") or MAX_IMAGE_PIXELS,
        mean=setting("image_mean", "norm_mean"),
        deviation=setting("image_std", "norm_std"),
    )


def _decode(data: bytes) -> Image:
    from PIL import Image, ImageOps

    # Left to choose, Pillow would hand some formats to outside programs.
    image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"))
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise ValueError(f"over the limit of {MAX_IMAGE_PIXELS:,} pixels")
    return ImageOps.exif_transpose(image).convert("RGB")
