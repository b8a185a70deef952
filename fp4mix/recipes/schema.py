"""What a recipe may say."""

from __future__ import annotations

import glob
import re
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fp4mix.errors import InputError
from fp4mix.inputs import Count, FieldError, fold_word, one_of, parse_size, suggest
from fp4mix.quantize.rounding import Method
from fp4mix.recipes.data_sources import BUILTIN_DATA, Data, DataSource, sources_of, spell, without_paths
from fp4mix.recipes.input_scales import NO_HEADROOM, InputScale
from fp4mix.recipes.layers import parse_layers, parse_spans

KEEP = "bf16"
MAX_SAMPLES = 1_000_000
MAX_SEQ_LEN = 1_048_576

Component = Literal[
    "attention",
    "linear_attention",
    "mlp",
    "experts",
    "shared_experts",
    "mamba",
    "latent",
    "router",
    "embeddings",
    "lm_head",
    "per_layer",
    "norms",
    "vision",
    "audio",
    "draft",
    "other",
]
Target = Literal["vllm", "gguf"]
KvCache = Literal["fp8", "bf16"]
ReasoningParser = Literal["auto", "ultra_v3", "none"]

# Other spellings, vLLM's own among them.
_FORMAT_ALIASES = {
    "keep": KEEP,
    "bfloat16": KEEP,
    "w4a16-nvfp4": "nvfp4-w4a16",
    "w4a4-nvfp4": "nvfp4-w4a4",
    "fp8-per-channel-per-token": "fp8-dynamic",
    "fp8-pb-wo": "fp8-block",
}


def _size(value: Any) -> Any:
    try:
        return parse_size(value) if isinstance(value, str) else value
    except InputError as error:
        raise ValueError(str(error)) from None


def _pattern(text: str) -> str:
    if re.search("[“”„‘’«»]", text):
        raise ValueError(f"the pattern {text} has typographic quotes. Type straight ones.")
    if not text or re.search(r"[\s,|\\^${}()]", re.sub(r"\[[^\]]*\]", "", text)):
        raise ValueError(
            f"{text!r} is not a pattern. Patterns are globs, with *, ? and [abc]. "
            'Give several as a list, like ["*.up_proj", "*.down_proj"].'
        )
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Size = Annotated[int, Field(gt=0), BeforeValidator(_size)]
RoundingName = Annotated[Method, one_of("rounding", Method)]
_Patterns = Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], BeforeValidator(_listed)]
_Components = Annotated[
    tuple[Annotated[Component, one_of("component", Component)], ...], BeforeValidator(_listed)
]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class Rule(_Section):
    """Gives `format` to the modules that meet all of `match`, `component` and `layers`."""

    match: _Patterns = ()
    component: _Components = ()
    layers: str | None = None
    format: str
    optional: bool = False

    @field_validator("layers", mode="before")
    @classmethod
    def _read_layers(cls, value: Any) -> str | None:
        if value is None:
            return None
        items = value if isinstance(value, list | tuple | range) else [value]
        text = " ".join(", ".join(map(str, items)).lower().split())
        parse_layers(text)
        return text

    @model_validator(mode="after")
    def _require_a_selector(self) -> Rule:
        if not self.match and not self.component:
            raise ValueError('this rule selects nothing. Add `match: "*.mlp.*"` or `component: mlp`, say.')
        return self

    def selects(self, module: str, component: str) -> bool:
        return (not self.component or component in self.component) and (
            not self.match or any(fnmatchcase(module, pattern) for pattern in self.match)
        )

    def holds_for(self, layer: int | None, layer_count: int) -> bool:
        """`layer` is None for a module outside the layers, which no rule with `layers` holds for."""
        if self.layers is None:
            return True
        spans = () if self.optional else parse_spans(self.layers) or ()
        if any(first < -layer_count or last >= layer_count for first, last in spans):
            raise InputError(
                f"A rule says `layers: {self.layers}`, but this model's layers are 0 to {layer_count - 1}. "
                "Correct it, or add `optional: true`."
            )
        return layer is not None and parse_layers(self.layers)(layer, layer_count)


class CalibrationSettings(_Section):
    data: Data = BUILTIN_DATA
    samples: Count = Field(default=64, ge=1, le=MAX_SAMPLES)
    seq_len: Count = Field(default=512, ge=2, le=MAX_SEQ_LEN)

    @property
    def sources(self) -> list[DataSource]:
        return sources_of(self.data)

    @property
    def label(self) -> str:
        return " + ".join(source.name for source in without_paths(self.sources))


class GgufSettings(_Section):
    """How the file calls itself."""

    # The end of the file's name.
    label: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")
    # `general.file_type`, which llama.cpp shows and does not act on.
    file_type: int | None = Field(None, ge=0, lt=1024)


class Recipe(_Section):
    version: int
    name: str = "custom"
    target: Annotated[Target, one_of("target", Target)] = "vllm"
    description: Annotated[str, BeforeValidator(lambda text: text or "")] = ""
    rules: tuple[Rule, ...]
    kv_cache: Annotated[KvCache, one_of("kv_cache", KvCache, {"keep": KEEP, "fp8-e4m3": "fp8"})] = "bf16"
    # By format.
    input_scales: dict[str, InputScale] | None = None
    rounding: RoundingName | None = None
    calibration: CalibrationSettings = CalibrationSettings()
    reasoning_parser: Annotated[ReasoningParser, one_of("reasoning_parser", ReasoningParser)] = "auto"
    target_size: Size | None = None
    gguf: GgufSettings | None = None

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this fp4mix reads recipes of `version: 1`, not {version}.")
        return version

    @field_validator("rules")
    @classmethod
    def _name_formats(cls, rules: tuple[Rule, ...], info: ValidationInfo) -> tuple[Rule, ...]:
        if "target" not in info.data:
            return rules
        named = []
        for index, rule in enumerate(rules):
            try:
                name = _format_name(rule.format, info.data["target"])
            except ValueError as error:
                raise FieldError(str(error), index, "format") from None
            named.append(rule.model_copy(update={"format": name}))
        return tuple(named)

    @field_validator("input_scales", mode="before")
    @classmethod
    def _require_formats(cls, scales: Any) -> Any:
        if scales and not (
            isinstance(scales, dict) and all(isinstance(each, dict | InputScale) for each in scales.values())
        ):
            raise ValueError("`input_scales` names a format first, like `{nvfp4-w4a4: {headroom: 2}}`.")
        return scales

    @field_validator("input_scales")
    @classmethod
    def _name_scaled_formats(cls, scales: dict[str, InputScale] | None) -> dict[str, InputScale] | None:
        named = {}
        for word, scale in (scales or {}).items():
            if (name := _FORMAT_ALIASES.get(fold_word(word), fold_word(word))) not in ("fp8", "nvfp4-w4a4"):
                raise FieldError(f"only fp8 and nvfp4-w4a4 have input scales, not {word[:80]!r}.", word)
            if (name, scale.headroom) == ("fp8", "auto"):
                raise FieldError("`auto` is for NVFP4's blocks. Give fp8 a factor, like 2.", word, "headroom")
            named[name] = scale
        return named or None

    def input_scale(self, format_name: str) -> InputScale:
        return (self.input_scales or {}).get(format_name, NO_HEADROOM)

    @model_validator(mode="after")
    def _check_target(self) -> Recipe:
        if self.target == "gguf" and self.kv_cache != KEEP:
            raise FieldError("a GGUF file holds no KV cache scales. Remove `kv_cache`.", "kv_cache")
        if self.target == "gguf" and self.input_scales:
            raise FieldError("a GGUF file holds no input scales. Remove `input_scales`.", "input_scales")
        if self.target != "gguf" and self.gguf:
            raise FieldError("`gguf` names a GGUF file. Add `target: gguf`, or remove it.", "gguf")
        return self

    def published(self) -> dict[str, Any]:
        """The recipe as plain data with no local path, for a manifest or a file."""
        data = self.model_dump(mode="json", exclude_none=True)
        data["rules"] = [rule.model_dump(mode="json", exclude_defaults=True) for rule in self.rules]
        sources = self.calibration.sources
        pairs = zip(sources, without_paths(sources), strict=True)
        # Without its folder, a glob would match other files wherever this recipe is used.
        named = spell([bare.at(glob.escape(bare.location)) if own.is_glob else bare for own, bare in pairs])
        data["calibration"]["data"] = named if isinstance(named, str) else list(named)
        return data


def _format_names(target: Target) -> list[str]:
    if target == "gguf":
        from fp4mix.quantize.formats.ggml import GGUF_FORMATS

        return [*GGUF_FORMATS, KEEP]
    from fp4mix.quantize.formats.vllm import VLLM_FORMATS

    return [*VLLM_FORMATS, KEEP]


def _format_name(word: str, target: Target) -> str:
    folded = _FORMAT_ALIASES.get(fold_word(word), fold_word(word))
    names = _format_names(target)
    if name := next((name for name in names if fold_word(name) == folded), None):
        return name
    if folded == "nvfp4" and target == "vllm":
        raise ValueError(
            "a bare `nvfp4` is ambiguous: to vLLM it means 4-bit activations too. Write `nvfp4-w4a16` for "
            "4-bit weights alone, or `nvfp4-w4a4` for both."
        )
    other: Target = "gguf" if target == "vllm" else "vllm"
    if folded in map(fold_word, _format_names(other)):
        raise ValueError(f"`{word}` is a format for `target: {other}`. Choose from: {', '.join(names)}.")
    raise ValueError(f"unknown format {word[:80]!r}. {suggest(word, names)}")
