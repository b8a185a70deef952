"""`fp4mix export`"""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

import fp4mix
from fp4mix.cli import flags
from fp4mix.cli.output import format_seconds, print_json, say, show_progress


def export(
    source: flags.Source,
    output: Annotated[str, Argument(metavar="OUT", help="The folder to write.")],
    recipe: flags.Recipe = None,
    rounding: flags.Rounding = None,
    target_size: flags.TargetSize = None,
    calib: flags.Calib = None,
    samples: flags.Samples = None,
    seq_len: flags.SeqLen = None,
    imatrix: flags.Imatrix = None,
    save_imatrix: flags.SaveImatrix = None,
    device: flags.Device = "auto",
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    stream_download: flags.StreamDownload = False,
    shard_size: flags.ShardSize = None,
    base_model: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="The Hub id that the card names for a folder source.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier export in OUT, finished or not.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Quantize SOURCE into the folder OUT. Run it again to go on after an interruption."""
    from fp4mix.inputs import format_size

    with show_progress() as progress:
        result = fp4mix.export_model(
            source,
            output,
            recipe=flags.only("recipe", recipe),
            rounding=rounding,
            target_size=target_size,
            calib=calib or None,
            samples=samples,
            seq_len=seq_len,
            imatrix=flags.only("imatrix", imatrix),
            save_imatrix=save_imatrix,
            device=device,
            revision=revision,
            trust_remote_code=trust_remote_code,
            stream_download=stream_download,
            shard_size=shard_size,
            base_model=base_model,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(result)
        return
    data = f", {result.calibration_tokens:,} calibration tokens" if result.calibration_tokens else ""
    say(f"Wrote and verified {result.output} in {format_seconds(result.seconds)}.")
    say(
        f"{format_size(result.source_bytes)} -> {format_size(result.output_bytes)}, "
        f"{result.bits_per_weight:.2f} bits a weight ({result.recipe}, {result.rounding} rounding{data})."
    )
    for used in result.calibration_sources:
        say(f"  {used.name}: {used.tokens:,} tokens, {used.tokens / result.calibration_tokens:.0%}")
    say(f"Serve it with:\n{result.serve_command}")
