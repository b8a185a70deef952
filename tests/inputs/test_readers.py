import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict

from fp4mix.errors import InputError
from fp4mix.inputs import format_size, parse_json, parse_size, read_text, read_yaml

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32"]


def trees(leaves, keys):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4),
        max_leaves=8,
    )


awkward_text = st.text('[]{}",\\ é\n')
json_values = trees(st.none() | st.integers() | st.floats(allow_nan=False) | awkward_text, awkward_text)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "réglages 1.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(saved, encoding, newline):
    assert read_text(saved(f"a é{newline}{newline}語".encode(encoding))) == "a é\n\n語"


def test_unreadable_text_is_named(saved, tmp_path):
    with pytest.raises(InputError, match=r"1\.yaml, line 3: .*0xE9.*Save the file as UTF-8"):
        read_text(saved("a\nb\ncafé au lait".encode("cp1252")))
    with pytest.raises(InputError, match="does not exist"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="Is a directory"):
        read_text(tmp_path)


@pytest.mark.parametrize(
    ("text", "size"),
    [("140MB", 140_000_000), (" 44 gib ", 44 << 30), ("0.29GB", 290_000_000), ("123", 123), (".5KiB", 512)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "44G", "1,5GB", "1.5", "-1MB", "0MB", "MB", "1e9", "nan", "5 apples"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(InputError, match="Write"):
        parse_size(text)


@seeded
@given(st.integers(1, 10**14))
def test_a_printed_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=1e-3)


def test_printed_sizes():
    assert [format_size(size) for size in (0, 999_999, 47_772_692_520)] == ["0 B", "1.000 MB", "47.77 GB"]


@seeded
@given(json_values, st.sampled_from(ENCODINGS), st.booleans())
def test_json_is_the_same_however_it_was_saved(value, encoding, escape):
    assert parse_json(json.dumps([value], ensure_ascii=escape).encode(encoding), "x") == [value]


@seeded
@given(st.binary() | st.text('[]{}",:\\1e-a \0').map(str.encode))
def test_any_bytes_are_json_or_refused(data):
    try:
        value = parse_json(data, "the index")
    except InputError as error:
        assert str(error).startswith("the index")
    else:
        assert value == json.loads(data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"a": {"b": 1, "b": 2}}', "'b' appears twice"),
        (b'{"a": 1,\n}', "line 2, column 1"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"9" * 5000, "4300 digits"),
    ],
    ids=["duplicate", "comma", "lfs", "digits"],
)
def test_bad_json_is_named(data, message):
    with pytest.raises(InputError, match=message):
        parse_json(data, "x")


@seeded
@given(
    st.lists(trees(st.none() | st.text(), st.text("abc_", min_size=1)), min_size=1, max_size=2), st.booleans()
)
def test_yaml_reads_what_pyyaml_writes(saved, value, flow):
    assert read_yaml(saved(yaml.safe_dump(value, default_flow_style=flow))).data == value


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from([*"a:-[]{},*&!?|>'\"#%\t\n\0\\ ", ": ", "- ", "<<", "---\n", "&a ", "*a"])))
def test_any_text_is_yaml_or_refused_with_the_files_name(saved, pieces):
    path = saved("".join(pieces))
    try:
        assert read_yaml(path).where(("absent", 3)).startswith(f"{path}, line ")
    except InputError as error:
        assert str(error).startswith(str(path))


def test_yaml_guesses_no_types_and_merges_aliases(saved):
    text = "base: &b {Revision: 0123, seq-len: 1e3}\njob:\n  <<: *b\n  Seq Len: no\n  empty:\n  word: 'null'"
    assert read_yaml(saved(text)).data["job"] == {
        "revision": "0123",
        "seq_len": "no",
        "empty": None,
        "word": "null",
    }


def test_an_anchor_may_be_set_again_and_the_first_merged_one_wins(saved):
    text = "- &a {x: 1}\n- &b {<<: *a, y: 1}\n- &a {x: 2, z: 2}\n- <<: [*b, *a]"
    document = read_yaml(saved(text))
    assert document.data[3] == {"x": "1", "y": "1", "z": "2"}
    assert [document.lines[3, key] for key in "xyz"] == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[" * 1_000_000, "nesting"), ("- " * 500_000, "nesting"), ("&a {<<: *a}", "undefined alias")],
    ids=["brackets", "dashes", "cycle"],
)
def test_endless_yaml_is_refused(saved, text, cause):
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_yaml(saved(text))


def test_a_merged_value_is_blamed_on_its_own_line(saved):
    class Job(BaseModel):
        model_config = ConfigDict(extra="forbid")
        source: str
        samples: int

    document = read_yaml(saved("defaults:\n  samples: many\njobs:\n  - sorce: a\n"))
    merged = document.data["defaults"] | document.data["jobs"][0]
    with pytest.raises(InputError) as refusal:
        document.validate(Job, merged, ("jobs", 0), ("defaults",))
    assert [line.split(", ", 1)[1] for line in str(refusal.value).splitlines()] == [
        "line 4: unknown key `sorce`. Did you mean `source`?",
        "line 4: `source` is missing. Add it.",
        "line 2: `samples` is 'many'. Input should be a valid integer, unable to parse string as an integer.",
    ]


UNDER_A_CAP = r"""
import resource, sys
from pathlib import Path
from fp4mix.calibration.data.files import read_records
from fp4mix.errors import InputError
from fp4mix.inputs import parse_json, read_yaml

resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

def saved(name, text):
    Path(sys.argv[1], name).write_text(text)
    return Path(sys.argv[1], name)

def chain(link, count):
    links = (f"a{n + 1}: &a{n + 1} " + link.replace("N", str(n)) for n in range(count))
    return "\n".join(["a0: &a0 [x]", *links])

for attempt in (
    lambda: read_yaml(saved("a", chain("[*aN, *aN, *aN, *aN, *aN, *aN]", 25))),
    lambda: read_yaml(saved("a", chain("[*aN]", 5000))),
    lambda: read_yaml(saved("a", "a: &a " + "x" * 1_000_000 + "\nb: [" + "*a, " * 10_000 + "]")),
    lambda: read_yaml(saved("a", "[\n" * 1_000_000)),
    lambda: read_yaml(saved("a", "[" + "a," * 1_900_000 + "]")),
    lambda: read_yaml(saved("a", chain("{<<: [*aN, *aN, *aN, *aN]}", 12).replace("[x]", "{x: y}"))),
    lambda: read_yaml(Path("/dev/zero")),
    lambda: parse_json(b"[" * 1_000_000, "x"),
    lambda: parse_json(b"[" + b"[]," * 20_000_000 + b"0]", "x"),
    lambda: parse_json(b" " * 65_000_000, "x"),
    lambda: list(read_records(saved("a.jsonl", '{"text": "' + "x" * 30_000_000))),
    lambda: list(read_records(saved("a.jsonl", '{"text": [' + "[]," * 10_000_000))),
):
    try:
        attempt()
    except InputError as error:
        print(str(error).partition("over the limit of ")[2].split(".")[0].split(", with")[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="The cap is Linux's.")
def test_oversized_input_is_refused_within_a_gibibyte(tmp_path):
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP, tmp_path], capture_output=True, text=True)
    assert run.stdout.splitlines() == [
        "200,000 values",
        "32 levels of nesting",
        "4,000,000 characters",
        "32 levels of nesting",
        "200,000 values",
        "200,000 values",
        "4,000,000 characters",
        "Python's stack",
        "4,000,000 JSON values",
        "64,000,000 bytes for JSON",
        "8,000,000 characters",
        "8,000,000 characters",
    ], run.stderr
