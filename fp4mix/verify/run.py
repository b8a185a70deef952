"""`verify_checkpoint`: whether a quantized checkpoint is whole, and will be read rightly."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fp4mix.checkpoint.source import CONFIG_NAME
from fp4mix.checkpoint.store import FileStore
from fp4mix.errors import InputError, Progress, no_progress
from fp4mix.inputs.records import NewerVersionError
from fp4mix.models.source import open_source
from fp4mix.output.manifest import MANIFEST_NAME, Manifest
from fp4mix.output.variants import find_manifest, find_variants, open_output, source_revision
from fp4mix.verify.files import check_hashes
from fp4mix.verify.findings import Findings
from fp4mix.verify.vllm import check_checkpoint


@dataclass(frozen=True)
class Verification:
    ok: bool
    # Sentences that each name a tensor or a file.
    problems: list[str]
    warnings: list[str]
    variants: list[str]
    # 0: there is no manifest.
    hashed_files: int
    compared_with_source: bool


def verify_checkpoint(
    output: str | Path,
    source: str | Path | None = None,
    *,
    revision: str | None = None,
    variant: str | None = None,
    progress: Progress = no_progress,
) -> Verification:
    """Check an export, a checkpoint that ModelOpt made, or a GGUF file, and compare it with `source`.

    Damage is returned. `InputError` is raised for what is no quantized checkpoint at all.
    """
    if revision is not None and source is None:
        raise InputError("--revision is the source's. Pass --source too, or leave it out.")
    with ExitStack() as cleanup:
        store, wanted = open_output(output, variant)
        cleanup.callback(store.close)
        _refuse_other_folders(store)
        findings = Findings(made_by_fp4mix=MANIFEST_NAME in store.sizes)
        manifest = _read_manifest(store, findings)
        model = None if source is None else open_source(source, source_revision(manifest, source, revision))
        if model:
            cleanup.callback(model.checkpoint.store.close)
        files = find_variants(store, manifest, wanted)
        for name, file in files.items():
            if file is None:
                check_checkpoint(store, model, findings, progress)
            else:
                from fp4mix.verify.gguf import check_gguf

                progress(f"checking {file}", 0.0)
                findings.problems += check_gguf(
                    store, file, manifest.variant(name) if manifest else None, model
                )
        hashed = {}
        if manifest and (chosen := [each for each in manifest.variants if each.name in files]):
            progress("hashing", 0.0)
            hashed = manifest.model_copy(update={"variants": chosen}).files
            findings.problems += check_hashes(store, hashed)
    problems = findings.all_problems()
    return Verification(
        not problems, problems, findings.all_warnings(), list(files), len(hashed), bool(model)
    )


def _refuse_other_folders(store: FileStore) -> None:
    names = [name for name in store.sizes if "/" not in name]
    if not any(
        name in (CONFIG_NAME, MANIFEST_NAME) or name.endswith((".safetensors", ".gguf")) for name in names
    ):
        raise InputError(f"{store.label} holds no checkpoint. Pass the folder that `fp4mix export` wrote.")


def _read_manifest(store: FileStore, findings: Findings) -> Manifest | None:
    try:
        return find_manifest(store)
    except NewerVersionError:
        raise
    except InputError as error:
        findings.problems.append(str(error))
        return None
