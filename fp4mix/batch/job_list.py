"""The YAML file that `fp4mix batch` reads."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from fp4mix.errors import InputError
from fp4mix.export.options import ExportOptions, Overwrite
from fp4mix.inputs import Count, Document, Options, read_yaml, suggest
from fp4mix.recipes.data_sources import sources_of, spell
from fp4mix.recipes.loading import builtin_files

_YES, _NO = ("true", "yes", "on"), ("false", "no", "off", "none")
# Hub ids, datasets and ModelOpt's recipes are named like this.
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)
_FILE_SUFFIXES = (".yaml", ".yml", ".txt", ".json", ".jsonl", ".csv", ".parquet", ".gguf")


class EvalSettings(Options):
    text: Path | None = None
    chunks: Count | None = Field(default=None, ge=1)
    chunk_tokens: Count | None = Field(default=None, ge=8)
    weights_only: bool = False
    cache: Path | None = None


class JobSettings(ExportOptions):
    overwrite: Overwrite = Overwrite.OWN
    eval: EvalSettings | None = None
    max_kld: float | None = Field(None, ge=0, allow_inf_nan=False)
    min_same_top: float | None = Field(None, ge=0, allow_inf_nan=False)
    upload: str | None = None
    private: bool = True
    replace: bool = False

    @field_validator("eval", mode="before")
    @classmethod
    def _read_eval(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.lower() not in (*_YES, *_NO):
            raise ValueError("`eval` should be true, false, or keys such as `text` and `chunks`.")
        return {} if value.lower() in _YES else None

    @field_validator("max_kld", "min_same_top", mode="before")
    @classmethod
    def _read_gate(cls, value: Any) -> Any:
        return None if str(value).lower() == "none" else value

    @field_validator("min_same_top", mode="before")
    @classmethod
    def _read_share(cls, value: Any) -> Any:
        number = re.fullmatch(r"(\d*\.?\d+)\s*(%?)", str(value).strip())
        if not number:
            return value
        share = float(number[1]) / (100 if number[2] else 1)
        if share > 1:
            raise ValueError(f"`min_same_top` is {value}, and cannot be over 1. Write it like 0.9 or 90%.")
        return share

    @field_validator("upload")
    @classmethod
    def _read_upload(cls, value: str | None) -> str | None:
        if value is None or value.lower() in _NO:
            return None
        if not re.fullmatch(r"[^/]+/[^/]+", value):
            raise ValueError(f"`upload` should be a repository, written OWNER/NAME, but is {value[:80]!r}.")
        return value

    @property
    def evaluation(self) -> EvalSettings | None:
        """A gate needs figures, so it asks for an eval."""
        gated = self.max_kld is not None or self.min_same_top is not None
        return self.eval or (EvalSettings() if gated else None)


class _JobFile(Options):
    defaults: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(
        default_factory=dict
    )
    jobs: list[dict[str, Any]] = Field(min_length=1)


@dataclass(frozen=True, eq=False)
class ListedJob:
    # The file and the line.
    where: str
    settings: JobSettings


def read_job_list(path: Path) -> list[ListedJob]:
    """One job for each recipe of each entry, with defaults applied and paths made absolute."""
    document = read_yaml(path)
    listed = document.validate(_JobFile)
    defaults = _checked_keys(document, listed.defaults, ("defaults",))
    jobs = []
    for index, entry in enumerate(listed.jobs):
        at = ("jobs", index)
        merged = _merge(defaults, _checked_keys(document, entry, at))
        recipes = merged.get("recipe")
        if isinstance(recipes, list) and not (recipes and all(recipes)):
            raise InputError(
                f"{document.where(at)}: the list of recipes is empty or has a gap. Name each one."
            )
        for recipe in recipes if isinstance(recipes, list) else [recipes]:
            settings = document.validate(JobSettings, merged | {"recipe": recipe}, at, ("defaults",))
            try:
                jobs.append(ListedJob(document.where(at), _resolve(settings, path.absolute().parent)))
            except InputError as error:
                raise InputError(f"{document.where(at)}: {error}") from None
    return jobs


def _checked_keys(document: Document, entry: dict[str, Any], at: tuple[str | int, ...]) -> dict[str, Any]:
    if entry.keys() >= {"recipe", "recipes"}:
        raise InputError(f"{document.where((*at, 'recipes'))}: `recipe` is given too. Keep one of the two.")
    for gate in ("max_kld", "min_same_top"):
        # A forgotten number must not let a model through.
        if gate in entry and entry[gate] is None:
            raise InputError(f"{document.where((*at, gate))}: `{gate}` is empty. Give a number, or `none`.")
    return {"recipe" if key == "recipes" else key: value for key, value in entry.items()}


def _merge(defaults: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """An empty value takes a default back."""
    merged = defaults | entry
    shared, own = defaults.get("eval"), entry.get("eval")
    if isinstance(shared, dict) and isinstance(own, dict):
        merged["eval"] = _merge(shared, own)
    elif isinstance(shared, dict) and str(own).lower() in _YES:
        merged["eval"] = shared
    return {key: value for key, value in merged.items() if value is not None}


def _resolve(job: JobSettings, base: Path) -> JobSettings:
    source = _locate(str(job.source), base)
    names = {"model": Path(os.path.abspath(source)).name.removesuffix(".gguf")}
    changes: dict[str, Any] = {"source": source}
    if job.recipe:
        recipe = str(job.recipe)
        names["recipe"] = re.sub(r"\.ya?ml$", "", Path(recipe).name, flags=re.IGNORECASE)
        is_builtin = recipe.lower().replace("_", "-") in builtin_files()
        changes["recipe"] = recipe if is_builtin else _locate(recipe, base)
    changes["output"] = _beside(_fill(str(job.output), names), base)
    if job.upload:
        changes["upload"] = _fill(job.upload, names)
    if job.calib:
        sources = sources_of(job.calib)
        changes["calib"] = spell([s if s.is_builtin else s.at(_locate(s.location, base)) for s in sources])
    if job.imatrix:
        changes["imatrix"] = _beside(str(job.imatrix), base)
    if job.eval:
        paths = {key: _beside(str(value), base) for key, value in job.eval if isinstance(value, Path)}
        changes["eval"] = job.eval.model_copy(update=paths)
    return job.model_copy(update=changes)


def _beside(path: str, base: Path) -> Path:
    if "\\" in path and not os.path.exists(base / path):
        raise InputError(f"the path {path} has a backslash. Separate folders with /.")
    return base / path


def _locate(value: str, base: Path) -> str | Path:
    """A path from the job list's folder, or else a name that is looked up elsewhere."""
    is_name = _NAME.fullmatch(value) and not value.lower().endswith(_FILE_SUFFIXES)
    # What exists only in the current folder must not be picked up from there.
    exists = os.path.exists(base / value) or os.path.exists(value)
    return value if is_name and not exists else _beside(value, base)


def _fill(template: str, names: dict[str, str]) -> str:
    def value_of(placeholder: re.Match[str]) -> str:
        name = placeholder[1].strip().lower()
        if name in names:
            return names[name]
        advice = "Name a recipe." if name == "recipe" else suggest(name, ["model", "recipe"])
        raise InputError(f"{placeholder[0]} in {template} stands for nothing. {advice}")

    return re.sub(r"\{([^{}]*)\}", value_of, template)
