"""`fp4mix upload`"""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

import fp4mix
from fp4mix.cli import flags
from fp4mix.cli.output import print_json, print_table, say


def upload(
    output: Annotated[str, Argument(metavar="OUT", help="A folder that `fp4mix export` wrote.")],
    repo_id: Annotated[str, Argument(metavar="REPO_ID", help="The Hub repository, as OWNER/NAME.")],
    private: Annotated[bool, Option("--private/--public", help="Who can see a new repository.")] = True,
    replace: Annotated[
        bool, Option("--replace", help="Allow a repository that holds another model.")
    ] = False,
    variant: flags.Variant = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Verify and list the changes, but make none.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Verify OUT and publish it on the Hugging Face Hub in one commit. Run it again after a failure."""
    from fp4mix.inputs import format_size

    result = fp4mix.upload_checkpoint(
        output,
        repo_id,
        private=private,
        replace=replace,
        variant=flags.only("variant", variant),
        dry_run=dry_run,
    )
    if as_json:
        print_json(result)
        return
    if not (result.changed or result.deleted):
        say(f"{result.url} is up to date.")
        return
    rows = [["write", name, format_size(result.files[name])] for name in result.changed]
    print_table(["Change", "File", "Size"], [*rows, *(["delete", name, ""] for name in result.deleted)], 2)
    new = f", a new {'private' if private else 'public'} repository" if result.created else ""
    if dry_run:
        say(f"A dry run: nothing was sent to {result.url}{new}.")
    else:
        say(f"Uploaded to {result.url}{new}, and checked against the manifest. Commit: {result.commit}")
