"""The text that `eval` scores."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from fp4mix.calibration.data.files import kind_of
from fp4mix.calibration.data.text_records import starts_with_json_rows
from fp4mix.errors import InputError
from fp4mix.inputs import read_text

DEFAULT_DATASET = "Salesforce/wikitext"
DEFAULT_CONFIG = "wikitext-2-raw-v1"


@dataclass(frozen=True)
class EvalText:
    # A dataset id or a file's base name.
    label: str
    content: str

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content.encode()).hexdigest()


def load_text(path: str | Path | None) -> EvalText:
    """A text file, or else WikiText-2's test split."""
    if path is None:
        return EvalText(f"{DEFAULT_DATASET} ({DEFAULT_CONFIG}, test)", _wikitext())
    path = Path(path).expanduser()
    is_plain = kind_of(path.name) in (None, "text") or not path.is_file()
    if not is_plain or starts_with_json_rows(content := read_text(path)):
        raise InputError(
            f"{path} holds rows of data, and only plain text is scored. Write the rows' text to a .txt file."
        )
    if "\0" in content:
        raise InputError(
            f"{path} is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8 text."
        )
    if not content.strip():
        raise InputError(f"{path} is empty. Pass a text of some thousands of words to --text.")
    return EvalText(path.name, content)


def _wikitext() -> str:
    import datasets

    # Or the library would send a usage count to Amazon S3.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        lines = datasets.load_dataset(DEFAULT_DATASET, DEFAULT_CONFIG, split="test")["text"]
    except Exception as error:  # `datasets` passes on the errors of many libraries.
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The default text, WikiText-2 from {DEFAULT_DATASET}, cannot be loaded "
            f"({type(error).__name__}: {cause}). Without a network, pass a text file with --text FILE."
        ) from None
    # The dataset has empty rows where wiki.test.raw, the file that llama.cpp scores, has a line of one space.
    return "".join(line or " \n" for line in lines)
