"""The arguments that several commands take. Their values are checked where Python's callers' are."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Argument, Option

from fp4mix.errors import InputError


def only(name: str, values: list[str] | None) -> Any:
    """A flag that names an input is parsed as a list, or a second one would silently replace the first."""
    if len(set(values or ())) > 1:
        raise InputError(
            f"--{name} is given more than once, and only one can be used. Run the command once for each."
        )
    return values[0] if values else None


def _text(metavar: str, description: str) -> Any:
    return Option(metavar=metavar, help=description, show_default=False)


Source = Annotated[str, Argument(metavar="SOURCE", help="A model's folder, a Hub id or a BF16 GGUF file.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Revision = Annotated[str | None, _text("REF", "The branch, tag or commit of a Hub id.")]
Recipe = Annotated[list[str] | None, _text("NAME|FILE", "See `fp4mix recipes`. Default: the model family's.")]
Rounding = Annotated[
    str | None,
    _text("max|search|weighted|gptq", "The first two need no data, and gptq is the most accurate."),
]
TargetSize = Annotated[str | None, _text("SIZE", "Choose formats that fit this size, like 140MB or 44GiB.")]
Calib = Annotated[
    list[str] | None,
    _text(
        "DATA",
        "A file, folder, quoted glob or Hub dataset, with :column=C,config=N,split=S if need be. Repeat it "
        "to blend sources, each with :share=N. Default: builtin.",
    ),
]
Samples = Annotated[int | None, _text("N", "How many calibration samples.")]
SeqLen = Annotated[int | None, _text("N", "Tokens a sample.")]
Imatrix = Annotated[
    list[str] | None, _text("FILE", "For GGUF: llama.cpp's importance matrix, in place of data.")
]
SaveImatrix = Annotated[
    str | None, _text("gguf|dat", "For GGUF: also write calibration's importance matrix, in this form.")
]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="Where the model runs.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Let the source's tokenizer run its own code.")
]
StreamDownload = Annotated[
    bool, Option("--stream-download", help="Hold only a few shards of a Hub source on disk at a time.")
]
ShardSize = Annotated[str | None, _text("SIZE", "The largest safetensors shard. Default: 5GB.")]
Variant = Annotated[list[str] | None, _text("NAME", "One preset of a GGUF folder. Default: all.")]
Quantized = Annotated[
    str, Argument(metavar="OUT", help="An export, a checkpoint that ModelOpt made, or a GGUF file.")
]
