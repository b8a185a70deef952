"""Several sources of calibration data at once, and globs and folders of code."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4mix import InputError, export_model, plan_export, verify_checkpoint
from fp4mix.batch.job_list import read_job_list
from fp4mix.calibration.data.datasets import open_dataset
from fp4mix.calibration.data.mixture import blend
from fp4mix.calibration.data.samples import load_samples
from fp4mix.checkpoint.store import FolderStore
from fp4mix.cli import run
from fp4mix.recipes.data_sources import DataSource
from fp4mix.recipes.loading import dump_recipe, load_recipe
from fp4mix.recipes.schema import CalibrationSettings
from tests.support.exports import contents, write_recipe, write_samples
from tests.support.tiny_tokenizer import make_tokenizer, write_tokenizer


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def numbered(word, lines=400):
    return "".join(f"{word} {number}\n" for number in range(lines))


def texts(found):
    tokenizer = make_tokenizer()
    return [tokenizer.decode(sample.input_ids.tolist()) for sample in found]


def words(found):
    """Each sample's commonest word."""
    return Counter(Counter(text.split()).most_common(1)[0][0] for text in texts(found))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {f"{word}.txt": numbered(word) for word in ("ant", "bee", "cow")})
    (model := tmp_path / "model").mkdir()
    write_tokenizer(model)

    def load(*data, samples=20):
        return load_samples(
            CalibrationSettings(data=data, samples=samples, seq_len=32), FolderStore(model), {}
        )

    return load


@pytest.mark.parametrize(
    ("data", "counts"),
    [
        ("ant.txt bee.txt", [10, 10]),
        ("ant.txt:share=3 bee.txt", [15, 5]),
        ("ant.txt:share=70 bee.txt:share=30", [14, 6]),
        ("ant.txt:share=0.1 bee.txt:share=.3", [5, 15]),
        ("ant.txt:share=80% bee.txt cow.txt", [16, 2, 2]),
        ("ant.txt:Share=0.25 bee.txt", [5, 15]),
        ("ant.txt:share=1000 bee.txt", [19, 1]),
        ("ant.txt ./ant.txt bee.txt", [10, 10]),
    ],
)
def test_each_source_has_its_share(load, data, counts):
    found = load(*data.split())
    assert words(found) == dict(zip(("ant", "bee", "cow"), counts, strict=False))
    assert [source.tokens for source in found.sources] == [32 * count for count in counts]
    assert found.warnings == ()


def test_a_source_gives_the_samples_that_it_would_give_alone(load):
    mixed = load("Built-in:share=3", "ant.txt")
    assert sorted(texts(mixed)) == sorted(texts(load("builtin"))[:15] + texts(load("ant.txt"))[:5])
    assert mixed.digest == load("builtin:share=3", "ant.txt").digest


def test_shares_are_of_tokens_not_of_rows(load, tmp_path):
    rows = write_samples(tmp_path, [[number] * 8 for number in range(20, 60)])["calib"]
    assert [(each.samples, each.tokens) for each in load(rows, "ant.txt").sources] == [(16, 128), (4, 128)]


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 50), st.floats(0.05, 1)), min_size=1, max_size=5), st.integers(5, 200)
)
def test_no_source_is_more_than_a_sample_ahead_of_another(sources, count):
    lengths, shares = zip(*sources, strict=True)
    chosen = blend([[length] * count for length in lengths], shares, count)
    taken = Counter(source for source, _ in chosen)
    assert len(set(chosen)) == count and len(taken) == len(sources)
    ends = [(taken[number], length / share) for number, (length, share) in enumerate(sources)]
    assert max((times - 1) * step for times, step in ends) <= min((times + 1) * step for times, step in ends)


def test_a_small_source_is_reported_and_not_repeated(load, tmp_path):
    write(tmp_path, {"few.txt": numbered("few", 12)})
    found, alone = load("few.txt", "ant.txt"), load("few.txt")
    assert len(set(texts(found))) == 20 and found.sources[0].tokens == alone.tokens
    assert [warning.split(":")[0] for warning in found.warnings] == [
        "few.txt is too small for its share of 50%"
    ]


def test_a_warning_names_its_source(load, tmp_path):
    write(tmp_path, {"rows.jsonl": json.dumps({"body": numbered("row")}) + '\n{"body": ""}\n'})
    (warning,) = load("rows.jsonl:column=body:share=1", "ant.txt").warnings
    assert warning.startswith("rows.jsonl:column=body: Of 2 calibration rows")


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("gone.txt", "gone.txt does not exist"),
        ("gone/*.py", "matches no file"),
        ("blank.txt", "blank.txt holds no text"),
        ("*.txt:split=test", "is a glob, so it has no split"),
        ("builtin:share=0", "above 0"),
        ("builtin:share=-1", "above 0"),
        ("builtin:share=nan", "above 0"),
        ("builtin:share=0,5", "like 0.25"),
        ("builtin:shar=2", "Did you mean `share`"),
        ("builtin:share=1,share=2", "two shares"),
        ("builtin:column=text", "only option is `share`"),
        ("./ant.txt:share=2", "given twice"),
        ("", "is empty"),
    ],
)
def test_a_bad_source_is_refused_before_any_work(tiny, tmp_path, monkeypatch, second, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"ant.txt": numbered("ant"), "blank.txt": "\n"})
    for command in (plan_export, lambda source, **options: export_model(source, "out", **options)):
        with pytest.raises(InputError, match=message):
            command(tiny("llama"), calib=["ant.txt", second])
    assert not list(tmp_path.glob("out*"))


def test_more_sources_than_samples_are_refused(load):
    with pytest.raises(InputError, match=r"3 sources .* Raise --samples"):
        load("ant.txt", "bee.txt", "cow.txt", samples=2)


LONG = numbered("python", 900)
EXPORTS = {
    "out/fp4mix-manifest.json": "{}",
    "out/README.md": numbered("card"),
    "next.fp4mix-partial/files/model.py": numbered("remote"),
}
PROJECT = {
    "src/main.py": numbered("python"),
    "src/deep/lib.rs": numbered("rust"),
    "src/deep/app.TSX": numbered("script"),
    "src/deep/latin.c": "/* café */".encode("latin-1"),
    "README.md": numbered("manual"),
    "package.json": '{"name": "app"}',
    "package-lock.json": json.dumps({"text": numbered("lock", 9000)}),
    "logo.png": b"\x89PNG\0",
    ".git/hook.sh": numbered("hidden"),
    "node_modules/left/pad.js": numbered("installed"),
}


@pytest.mark.parametrize(
    ("files", "pattern", "expected"),
    [
        (PROJECT, "", "python rust script manual"),
        (PROJECT, "/**/*.rs", "rust"),
        (PROJECT, "/src/*", "python"),
        ({"a.md": numbered("one"), "b.rst": numbered("two")}, "", "one two"),
        ({"rows.txt": numbered("rows"), "get.py": "import os", "cut.py": "import re"}, "", "rows"),
        ({"train.jsonl": json.dumps(numbered("rows")), "a.py": LONG, "b.py": LONG}, "", "rows"),
        ({"a.py": LONG, "b.py": LONG, "tests/case.txt": numbered("rows")}, "", "python"),
        ({"a.py": LONG} | EXPORTS, "", "python"),
        ({"a.py": LONG} | EXPORTS, "/**", "python"),
        ({"a.jsonl": json.dumps(numbered("one")), "b.txt": numbered("two")}, "/[ab].*", "one two"),
    ],
)
def test_folders_of_code_and_globs(load, tmp_path, files, pattern, expected):
    write(tmp_path / "app [v2]", files)
    found = load(f"{tmp_path}/app [v2]{pattern}", samples=1000)
    assert {word for word, times in words(found).items() if times > 10} == set(expected.split())
    assert any("1 broken, the first at latin.c" in each for each in found.warnings) == ("script" in expected)


def test_a_folder_that_could_be_code_or_data_says_how_it_is_read(load, tmp_path):
    write(tmp_path / "set", {"rows.txt": numbered("rows"), "a.py": LONG, "b.py": LONG, "c.py": LONG})
    assert "as a dataset, without its 3 source files" in load("set").warnings[0]
    (tmp_path / "set/tests").mkdir()
    (tmp_path / "set/rows.txt").rename(tmp_path / "set/tests/rows.txt")
    assert "as code, without its data files (tests/rows.txt)" in load("set").warnings[0]


def test_a_script_does_not_stand_in_for_data_that_is_missing(load, tmp_path):
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    write(tmp_path / "set", {"train.jsonl": pointer, "a.py": LONG, "b.sh": LONG})
    with pytest.raises(InputError, match="git lfs pull"):
        load("set")


def test_under_a_glob_images_lie_beside_each_file(tmp_path):
    write(tmp_path, {f"{name}/rows.jsonl": '{"image": "1.png", "text": "A"}' for name in "ab"})
    dataset = open_dataset(DataSource(f"{tmp_path}/*/rows.jsonl"))
    assert [dataset.folder for _ in dataset.records] == [tmp_path / "a", tmp_path / "b"]


def test_a_published_recipe_loads_and_matches_no_other_files(load, tmp_path):
    write(tmp_path, {"a/t.txt": LONG, "b/t.txt": LONG, "docs/a.md": LONG, "out/README.md": LONG})
    data = ["a/t.txt:share=3", "b/t.txt", "docs/*.md"]
    assert [each.name for each in load(*data).sources] == ["t.txt", "t.txt (2)", "*.md"]
    recipe = load_recipe(write_recipe(tmp_path, ("*", "fp8"), calibration={"data": data}))
    write(tmp_path, {"out/recipe.yaml": dump_recipe(recipe)})
    with pytest.raises(InputError, match="matches no file"):
        load(load_recipe(tmp_path / "out/recipe.yaml").calibration.data[2])


def test_recipes_and_job_lists_find_each_source_beside_them(tmp_path):
    write(tmp_path, {"a.txt": "A", "src/b.py": "B"})
    data = ["a.txt:share=2", "src/*.py", "builtin", "acme/texts:split=test,share=3"]
    located = (f"{tmp_path}/a.txt:share=2", f"{tmp_path}/src/*.py", *data[2:])
    recipe = load_recipe(write_recipe(tmp_path, ("*", "fp8"), calibration={"data": data}))
    assert recipe.calibration.data == located
    assert recipe.published()["calibration"]["data"] == ["a.txt:share=2", "[*].py", *data[2:]]
    write(tmp_path, {"jobs.yaml": json.dumps({"jobs": [{"source": "m", "output": "o", "calib": data}]})})
    assert read_job_list(tmp_path / "jobs.yaml")[0].settings.calib == located


def test_a_slip_in_a_list_is_refused_by_its_line(tmp_path):
    write(
        tmp_path,
        {"r.yaml": "version: 1\nrules: []\ncalibration:\n  data:\n  - builtin\n  - a.txt: share=2\n"},
    )
    with pytest.raises(InputError, match=r"line 6: .*no space after a colon"):
        load_recipe(tmp_path / "r.yaml")


def test_an_export_names_each_source_and_its_tokens(tiny, tmp_path, capsys):
    write(tmp_path, {"ant.txt": numbered("ant")})
    source, out, data = tiny("llama"), tmp_path / "out", [f"{tmp_path}/ant.txt:share=3", "builtin"]
    flags = ["--calib", data[0], "--calib", data[1], "--samples", "8", "--seq-len", "32"]
    assert run(["export", str(source), str(out), *flags]) == 0
    assert "  ant.txt: 192 tokens, 75%\n  builtin: 64 tokens, 25%\n" in capsys.readouterr().out
    manifest = json.loads((out / "fp4mix-manifest.json").read_text())
    assert manifest["version"] == 2 and manifest["variants"][0]["calibration"]["sources"] == [
        {"name": "ant.txt", "samples": 6, "tokens": 192},
        {"name": "builtin", "samples": 2, "tokens": 64},
    ]
    assert "`ant.txt` (192 tokens), `builtin` (64 tokens)" in (out / "README.md").read_text()
    assert verify_checkpoint(out, source).problems == []
    assert not any(str(tmp_path).encode() in content for content in contents(out).values())

    again = export_model(source, tmp_path / "again", calib=data, samples=8, seq_len=32)
    assert contents(again.output, "*.safetensors") == contents(out, "*.safetensors")


def test_one_source_keeps_the_first_form_of_the_manifest(tiny, tmp_path):
    result = export_model(tiny("llama"), tmp_path / "out", **write_samples(tmp_path))
    manifest = json.loads((result.output / "fp4mix-manifest.json").read_text())
    assert manifest["version"] == 1
    assert set(manifest["variants"][0]["calibration"]) == {"data", "samples", "seq_len", "tokens", "sha256"}
    assert [(each.name, each.tokens) for each in result.calibration_sources] == [("samples.jsonl", 160)]
