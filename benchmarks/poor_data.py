"""SmolLM2's KL divergence after `gptq` on degenerate calibration data, as a share of `search`'s.

    python benchmarks/poor_data.py --wikitext wiki.test.raw

Exits with 1 if any is above `search` by more than its standard error, or draws no warning.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tokenizers import Tokenizer
from trained_models import download

import fp4mix

PAD = 2


def poor_sets(tokenizer):
    [path] = Path(fp4mix.__file__).parent.rglob("reference.txt")
    prose = tokenizer.encode(path.read_text()).ids
    line = tokenizer.encode("Please hold, and somebody will be with you shortly.\n").ids

    def passages(count, length):
        return [prose[start : start + length] for start in range(0, len(prose), len(prose) // count)][:count]

    return {
        "left padding": [[PAD] * 112 + row for row in passages(16, 16)],
        "right padding": [row + [PAD] * 112 for row in passages(16, 16)],
        "one repeated token": [tokenizer.encode(" the").ids * 128] * 16,
        "one repeated line": [(line * 256)[start : start + 128] for start in range(0, 2048, 128)],
        "very short rows": passages(1024, 2),
        "a single sample": passages(1, 128),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--wikitext", type=Path, required=True, help="WikiText-2's raw test split")
    parser.add_argument("--chunks", type=int, default=8)
    arguments, missed = parser.parse_args(), []
    source = download("smollm2")
    with tempfile.TemporaryDirectory() as folder:
        output, data, cache = (Path(folder, name) for name in ("out", "data.jsonl", "cache"))

        def score(**options):
            warnings = fp4mix.export_model(source, output, overwrite=True, **options).warnings
            text = {"text": arguments.wikitext, "chunks": arguments.chunks, "cache": cache}
            return fp4mix.evaluate_checkpoint(output, source, record=False, **text).quality, warnings

        search, _ = score(rounding="search")
        print(f"search: KLD {search.kld:.4f} +- {search.kld_stderr:.4f}", flush=True)
        for name, rows in poor_sets(Tokenizer.from_file(f"{source}/tokenizer.json")).items():
            data.write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
            found, warnings = score(calib=data, samples=len(rows))
            print(f"{name}: KLD {found.kld:.4f}, {found.kld / search.kld:.3f} of search's", flush=True)
            if found.kld > search.kld + search.kld_stderr:
                missed.append(f"{name} is worse than search")
            if not any("data is poor" in warning for warning in warnings):
                missed.append(f"{name} drew no warning")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
