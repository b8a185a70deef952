"""The `fp4mix` command. Each subcommand parses, calls one public function, and prints."""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from fp4mix.cli.batch import batch
from fp4mix.cli.eval import evaluate
from fp4mix.cli.export import export
from fp4mix.cli.output import report_error, show_logs
from fp4mix.cli.plan import plan
from fp4mix.cli.process import tune_process
from fp4mix.cli.recipes import recipes
from fp4mix.cli.upload import upload
from fp4mix.cli.verify import verify
from fp4mix.errors import Fp4mixError, InputError, explain_exhaustion

_INTERRUPTED = 130

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
app.command()(export)
app.command()(plan)
app.command()(verify)
app.command("eval")(evaluate)
app.command()(batch)
app.command()(upload)
app.command()(recipes)


def _print_version(asked: bool) -> None:
    if asked:
        print(metadata.version("fp4mix"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn a BF16 language model into a mixed-precision checkpoint for vLLM or llama.cpp."""


def run(arguments: Sequence[str]) -> int:
    """Run a command line, and return its exit status."""
    try:
        with show_logs():
            app(list(arguments), prog_name="fp4mix")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            report_error("Interrupted. An export goes on from its last finished layer when you run it again.")
        return int(stop.code or 0)
    except Fp4mixError as error:
        report_error(str(error))
        return 2 if isinstance(error, InputError) else 1
    except OSError as error:
        report_error(f"{error}. Check that the path exists, its permissions, and the free space.")
        return 1
    except (MemoryError, RuntimeError) as error:
        if (explained := explain_exhaustion(error)) is error:
            raise
        report_error(str(explained))
        return 1
    return 0


def main() -> None:
    tune_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not fail a finished export.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    # Spares the interpreter a last scan of every object. Triton would print its own as leaks.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(status)
