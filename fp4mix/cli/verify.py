"""`fp4mix verify`"""

from __future__ import annotations

from typing import Annotated

from typer import Option

import fp4mix
from fp4mix.cli import flags
from fp4mix.cli.output import note, print_json, say, show_progress
from fp4mix.errors import Fp4mixError


def verify(
    output: flags.Quantized,
    source: Annotated[
        list[str] | None,
        Option("--source", metavar="SOURCE", help="Also compare it with this folder or Hub id."),
    ] = None,
    revision: flags.Revision = None,
    variant: flags.Variant = None,
    as_json: flags.Json = False,
) -> None:
    """Check that OUT is complete and will be read rightly. Exits with 1 if it is damaged."""
    from fp4mix.verify.findings import condense

    with show_progress() as progress:
        result = fp4mix.verify_checkpoint(
            output,
            flags.only("source", source),
            revision=revision,
            variant=flags.only("variant", variant),
            progress=progress,
        )
    for warning in condense(result.warnings):
        note(f"warning: {warning}")
    if as_json:
        print_json(result)
    elif result.ok:
        hashes = (
            f"{result.hashed_files} files match the manifest" if result.hashed_files else "It has no manifest"
        )
        compared = (
            "it matches its source" if source else "--source would also compare the weights with the source's"
        )
        say(f"{output} is sound. {hashes}, and {compared}.")
    else:
        say("\n".join(condense(result.problems)))
    if not result.ok:
        count = len(result.problems)
        raise Fp4mixError(
            f"{output} has {count:,} problem{'s' * (count > 1)}, so do not serve it. Copy or export it again."
        )
