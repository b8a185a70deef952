"""`fp4mix plan`"""

from __future__ import annotations

import fp4mix
from fp4mix.cli import flags
from fp4mix.cli.output import print_json, print_table, say


def plan(
    source: flags.Source,
    recipe: flags.Recipe = None,
    rounding: flags.Rounding = None,
    target_size: flags.TargetSize = None,
    calib: flags.Calib = None,
    samples: flags.Samples = None,
    seq_len: flags.SeqLen = None,
    imatrix: flags.Imatrix = None,
    device: flags.Device = "auto",
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    stream_download: flags.StreamDownload = False,
    shard_size: flags.ShardSize = None,
    as_json: flags.Json = False,
) -> None:
    """Show what an export would write, from the headers alone."""
    from fp4mix.inputs import format_size

    result = fp4mix.plan_export(
        source,
        recipe=flags.only("recipe", recipe),
        rounding=rounding,
        target_size=target_size,
        calib=calib or None,
        samples=samples,
        seq_len=seq_len,
        imatrix=flags.only("imatrix", imatrix),
        device=device,
        revision=revision,
        trust_remote_code=trust_remote_code,
        stream_download=stream_download,
        shard_size=shard_size,
    )
    if as_json:
        print_json(result)
        return

    def figures(parameters: int, before: int, after: int, bits: float | None) -> list[str]:
        return [f"{parameters:,}", format_size(before), format_size(after), f"{bits:.2f}" if bits else ""]

    rows = [
        [
            row.component,
            row.format,
            *figures(row.parameters, row.source_bytes, row.output_bytes, row.bits_per_weight),
        ]
        for row in result.components
    ]
    parameters = sum(row.parameters for row in result.components)
    rows.append(
        ["total", "", *figures(parameters, result.source_bytes, result.output_bytes, result.bits_per_weight)]
    )
    say(f"{result.source}: recipe {result.recipe}, {result.rounding} rounding\n")
    print_table(["component", "format", "parameters", "before", "after", "bits/weight"], rows, text_columns=2)
    say(f"\nTensor data: {result.output_bytes:,} bytes")
    if result.tensor_parallel:
        say(f"Tensor-parallel sizes that load: {', '.join(map(str, result.tensor_parallel))}")
    downloads = f", and {format_size(result.download_bytes)} for downloads" if result.download_bytes else ""
    memory, disk = format_size(result.peak_memory_bytes), format_size(result.disk_bytes)
    say(f"The export needs about {memory} of memory and {disk} of disk{downloads}.")
    for text in result.warnings:
        say(f"note: {text}")
