"""`fp4mix eval`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

import fp4mix
from fp4mix.cli import flags
from fp4mix.cli.output import print_json, print_table, say, show_progress

if TYPE_CHECKING:
    from fp4mix.evaluation.clipping import Clipping

_WORST_SHOWN = 5


def evaluate(
    output: flags.Quantized,
    source: Annotated[
        list[str],
        Option("--source", metavar="SOURCE", help="The model that it was made from: a folder or a Hub id."),
    ],
    text: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="The plain text to score. Default: WikiText-2's test split."),
    ] = None,
    chunks: Annotated[int, Option(metavar="N", help="How many chunks of the text.")] = 40,
    chunk_tokens: Annotated[int, Option(metavar="N", help="Tokens a chunk.")] = 512,
    weights_only: Annotated[
        bool, Option("--weights-only", help="Leave activations and the KV cache unrounded.")
    ] = False,
    variant: flags.Variant = None,
    cache: Annotated[
        str | None, Option(metavar="FOLDER", help="Keep the source's pass here, for later runs to skip.")
    ] = None,
    record: Annotated[bool, Option(help="Put the figures into the export's report and card.")] = True,
    device: flags.Device = "auto",
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
    stream_download: flags.StreamDownload = False,
    as_json: flags.Json = False,
) -> None:
    """Measure how far the predictions of OUT are from those of its source."""
    with show_progress() as progress:
        result = fp4mix.evaluate_checkpoint(
            output,
            flags.only("source", source),
            text=flags.only("text", text),
            chunks=chunks,
            chunk_tokens=chunk_tokens,
            weights_only=weights_only,
            variant=flags.only("variant", variant),
            cache=cache,
            record=record,
            device=device,
            revision=revision,
            trust_remote_code=trust_remote_code,
            stream_download=stream_download,
            progress=progress,
        )
    if as_json:
        alone = result.quality.model_dump() if len(result.variants) == 1 else {}
        print_json(
            alone | {"variants": result.variants, "recorded": result.recorded, "clipping": result.clipping}
        )
        return
    rows = [
        [
            name,
            f"{quality.kld:.5f} +/- {quality.kld_stderr:.5f}",
            f"{quality.kld_p99:.4f}",
            f"{quality.same_top:.2%}",
            f"{quality.perplexity:.4f}",
            f"{quality.source_perplexity:.4f}",
        ]
        for name, quality in result.variants.items()
    ]
    print_table(["variant", "KLD", "99th percentile", "same top", "perplexity", "source's"], rows)
    test = next(iter(result.variants.values()))
    rounded = "weights only" if test.weights_only else "activations and KV cache as vLLM rounds them"
    say(f"\n{test.chunks} chunks of {test.chunk_tokens} tokens of {test.text}; {rounded}.")
    if result.clipping:
        _print_clipping(result.clipping)
    if result.recorded:
        say("The figures are now in the report and the model card.")


def _print_clipping(scales: list[Clipping]) -> None:
    clipped = sorted((each for each in scales if each.share), key=lambda each: -each.share)
    say(f"{len(clipped):,} of {len(scales):,} static scales clip on this text.")
    if clipped:
        rows = [[each.name, f"{each.share:.3%}", f"{each.peak:.2f}"] for each in clipped[:_WORST_SHOWN]]
        print_table(["most often", "tokens clipped", "peak / range"], rows)
