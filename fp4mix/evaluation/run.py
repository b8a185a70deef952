"""`evaluate_checkpoint`: how far a quantized model's predictions are from its source's."""

from __future__ import annotations

import logging
import os
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import Field

from fp4mix.checkpoint.store import FileStore, FolderStore
from fp4mix.errors import InputError, Progress, no_progress
from fp4mix.evaluation.candidates import Candidate, gguf_candidate, modelopt_candidate
from fp4mix.evaluation.clipping import Clipping, summarize_clipping
from fp4mix.evaluation.text import EvalText, load_text
from fp4mix.inputs import DeviceName, Options
from fp4mix.models.model import Model
from fp4mix.models.source import open_source
from fp4mix.output.card import record_quality
from fp4mix.output.manifest import Manifest
from fp4mix.output.report import Quality
from fp4mix.output.variants import find_manifest, find_variants, open_output, source_revision
from fp4mix.ranks import join_ranks
from fp4mix.recipes.schema import MAX_SEQ_LEN

_log = logging.getLogger(__name__)


class EvalOptions(Options):
    revision: str | None = None
    text: Path | None = None
    chunks: int = Field(40, ge=1)
    chunk_tokens: int = Field(512, ge=8, le=MAX_SEQ_LEN)
    weights_only: bool = False
    variant: str | None = None
    cache: Path | None = None
    record: bool = True
    device: DeviceName = "auto"
    trust_remote_code: bool = False
    stream_download: bool = False


@dataclass(frozen=True)
class Evaluation:
    # By name: "vllm", or each GGUF preset.
    variants: dict[str, Quality]
    # Whether the figures went into the export's report and card.
    recorded: bool
    # Of each static scale that was simulated. GGUF files have none.
    clipping: list[Clipping]

    @property
    def quality(self) -> Quality:
        """The figures, where only one variant was scored."""
        if len(self.variants) > 1:
            raise InputError(f"Several variants were scored. Take one of: {', '.join(self.variants)}.")
        return next(iter(self.variants.values()))


def evaluate_checkpoint(
    output: str | Path, source: str | Path, *, progress: Progress = no_progress, **options: object
) -> Evaluation:
    """Score the files of `output` against `source` by llama-perplexity's protocol.

    `options` are the flags of `fp4mix eval`, such as `text="wiki.test.raw"` or `weights_only=True`. All the
    presets of a GGUF folder are scored, unless `variant` names one.
    """
    checked, ranks = EvalOptions.of(**options), join_ranks()
    progress("opening", 0.0)
    with ExitStack() as cleanup:
        store, wanted = open_output(output, checked.variant)
        cleanup.callback(store.close)
        manifest = find_manifest(store)
        files = find_variants(store, manifest, wanted)
        scratch = Path(cleanup.enter_context(_scratch_folder(store)))
        revision = source_revision(manifest, source, checked.revision)
        model = open_source(source, revision, scratch / "shards" if checked.stream_download else None)
        cleanup.callback(model.checkpoint.store.close)
        check_runnable(model)
        candidates = [
            gguf_candidate(model, store, file)
            if file
            else modelopt_candidate(model, store, checked.weights_only)
            for file in files.values()
        ]
        is_own = _is_made_from(candidates[0], model)
        if cache := checked.cache and checked.cache.expanduser():
            _make_cache(cache)
        text = load_text(checked.text)
        chunks = cut_text(text, model, checked)

        from fp4mix.evaluation.kld import score
        from fp4mix.network.pool import choose_device, make_pool

        pool = make_pool(choose_device(checked.device), scratch)
        scores = score(model, candidates, chunks, pool, ranks, cache, progress)
        clipping = summarize_clipping(ranks.from_all(lambda: candidates[0].clip_counts))
        qualities = {
            name: Quality(
                **asdict(figures),
                text=text.label,
                text_sha256=text.sha256,
                chunks=len(chunks),
                chunk_tokens=chunks.shape[1],
                weights_only=checked.weights_only or file is not None,
            )
            for (name, file), figures in zip(files.items(), scores, strict=True)
        }
        recorded = (
            checked.record and is_own and ranks.from_leader(partial(_record, store, manifest, qualities))
        )
    return Evaluation(qualities, recorded, clipping)


def _scratch_folder(store: FileStore) -> tempfile.TemporaryDirectory[str]:
    """Beside the output if that may be written, since the system's folder may be small or in memory."""
    beside = store.folder.resolve().parent if isinstance(store, FolderStore) else None
    return tempfile.TemporaryDirectory(
        prefix=".fp4mix-eval-", dir=beside if beside and os.access(beside, os.W_OK) else None
    )


def _make_cache(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written: {error.strerror}. Give --cache another folder."
        ) from None


def check_runnable(model: Model) -> None:
    if model.cannot_run:
        raise InputError(
            f"{model.checkpoint.store.label} cannot be run: {model.cannot_run}. Score it with the program "
            "that serves it, such as llama-perplexity."
        )


def cut_text(text: EvalText, model: Model, options: EvalOptions) -> np.ndarray:
    from fp4mix.calibration.data.tokenizer import evaluation_chunks, load_tokenizer

    checkpoint, positions = model.checkpoint, model.text_config.get("max_position_embeddings")
    if isinstance(positions, int) and options.chunk_tokens > positions:
        raise InputError(
            f"{checkpoint.store.label} takes {positions:,} tokens at most. Pass a smaller --chunk-tokens."
        )
    tokenizer = load_tokenizer(checkpoint.store, checkpoint.config, options.trust_remote_code)
    chunks = evaluation_chunks(text.content, tokenizer, options.chunk_tokens, options.chunks)
    if len(chunks) < options.chunks:
        _log.warning(f"{text.label} fills only {len(chunks)} of the {options.chunks} chunks asked for.")
    return chunks


def _is_made_from(candidate: Candidate, model: Model) -> bool:
    """The final norm is never quantized, and training changes it."""
    norm = model.weights[model.final_norm]
    ours, theirs = (read(norm, 0, 1).astype(np.float32) for read in (candidate.read, model.read))
    # ModelOpt may have saved an F32 source in BF16.
    if np.allclose(ours, theirs, rtol=2**-8, atol=0):
        return True
    _log.warning(
        f"{candidate.label} was not made from {model.checkpoint.store.label}: its {norm.name} differs. The "
        "figures measure more than quantization, and are not recorded."
    )
    return False


def _record(store: FileStore, manifest: Manifest | None, qualities: dict[str, Quality]) -> bool:
    if not (manifest and isinstance(store, FolderStore) and all(map(manifest.variant, qualities))):
        return False
    # Figures that took hours are still printed if the folder is read-only or its report is damaged.
    try:
        for name, quality in qualities.items():
            record_quality(store.folder, name, quality)
    except (OSError, InputError) as error:
        _log.warning(f"The figures are not recorded in the report and the card: {error}")
        return False
    return True
