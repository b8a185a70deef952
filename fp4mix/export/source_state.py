"""An export comes from one state of its source: whole at the start of the run, and the same at its end."""

from __future__ import annotations

from fp4mix.checkpoint.side_files import INPUT_FILE, LOADED_FILE, require_whole
from fp4mix.checkpoint.source import CONFIG_NAME
from fp4mix.errors import DamagedWeightsError, InputError
from fp4mix.export.job import Job
from fp4mix.models.source import with_own_head


def fetch_source(job: Job) -> None:
    """Get what planning left on the Hub, now and not after hours of work."""
    model, store = job.plan.model, job.plan.model.checkpoint.store
    check_source_unchanged(job)
    for name in job.target.source_files():
        store.path(name)
    require_whole(store, job.target.side_files().values())
    # Only a GGUF file leaves out the copy of a tied head.
    if job.plan.recipe.target == "gguf" and with_own_head(model, download=True) is not model:
        raise InputError(
            f"The head of {store.label} differs from its embeddings in a few rows, which only the whole "
            "download shows. Run the command again, without --stream-download."
        )


def check_source_unchanged(job: Job) -> None:
    """A change to what shaped the finished layers drops them. After any other, the rerun goes on."""
    checkpoint, store = job.plan.model.checkpoint, job.plan.model.checkpoint.store
    loaded = sorted(filter(LOADED_FILE.fullmatch, {*store.sizes, *store.names_now()}))
    config = [CONFIG_NAME] if CONFIG_NAME in store.sizes else []
    inputs = filter(INPUT_FILE.fullmatch, loaded) if job.samples else ()
    store.require_unchanged([*checkpoint.shards, *config, *inputs], DamagedWeightsError)
    store.require_unchanged([*loaded, *job.target.source_files()], InputError)
