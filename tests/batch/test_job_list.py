from pathlib import Path

import pytest

from fp4mix.batch.job_list import EvalSettings, JobSettings, read_job_list
from fp4mix.errors import InputError
from fp4mix.export.options import ExportOptions

EXAMPLES = Path(__file__).parents[2] / "examples"


def read(folder, text):
    (folder / "jobs.yaml").write_text(text)
    return [job.settings for job in read_job_list(folder / "jobs.yaml")]


def test_the_example_crosses_one_source_with_two_recipes():
    first, second = (job.settings for job in read_job_list(EXAMPLES / "smollm2.yaml"))
    assert first.source == second.source == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (first.recipe, first.output) == ("mlp-nvfp4", EXAMPLES / "out/smollm2-mlp-nvfp4")
    assert (second.recipe, second.output) == (EXAMPLES / "all-nvfp4.yaml", EXAMPLES / "out/smollm2-all-nvfp4")
    assert first.eval.text.is_file()


def test_a_job_overrides_defaults_and_an_empty_value_takes_one_back(tmp_path):
    first, second, third = read(
        tmp_path,
        """
        defaults:
          source: acme/tiny
          recipes: [mlp-nvfp4]
          samples: 8
          upload: acme/{model}-{recipe}
          eval: {chunks: 3, text: a.txt}
        jobs:
          - {output: a, Seq-Len: "64", eval: true, min_same_top: 90%, revision: 0123456}
          - {output: b, recipe: x.yaml, samples: , upload: false, eval: {chunks: 5}}
          - {output: c, eval: false, private: no}
        """,
    )
    assert (first.samples, first.seq_len, first.min_same_top, first.revision) == (8, 64, 0.9, "0123456")
    assert (first.upload, first.private, first.eval.chunks) == ("acme/tiny-mlp-nvfp4", True, 3)
    assert (second.samples, second.upload, second.recipe) == (None, None, tmp_path / "x.yaml")
    assert (second.eval.chunks, second.eval.text) == (5, tmp_path / "a.txt")
    assert (third.evaluation, third.private) == (None, False)


def test_a_gate_asks_for_an_eval(tmp_path):
    [job] = read(tmp_path, "jobs: [{source: a/b, output: c, max_kld: 1e-2}]")
    assert job.max_kld == 0.01 and job.evaluation is not None


def test_paths_start_at_the_list_and_never_at_the_current_folder(tmp_path, monkeypatch):
    base, elsewhere = tmp_path / "my jöbs", tmp_path / "elsewhere"
    for folder in (base / "models/a", base / "texts", base / "mlp-nvfp4", elsewhere / "models/b"):
        folder.mkdir(parents=True)
    monkeypatch.chdir(elsewhere)
    jobs = read(
        base,
        """
        defaults: {output: "../{model}"}
        jobs:
          - {source: models/a, calib: "texts:column=body", recipe: mlp-nvfp4, imatrix: a.dat}
          - {source: models/b, calib: Built-in}
          - {source: acme/c, calib: "acme/texts:split=train"}
        """,
    )
    assert [job.source for job in jobs] == [base / "models/a", base / "models/b", "acme/c"]
    assert [job.calib for job in jobs] == [f"{base}/texts:column=body", "builtin", "acme/texts:split=train"]
    assert (jobs[0].recipe, jobs[0].imatrix, jobs[0].output) == ("mlp-nvfp4", base / "a.dat", base / "../a")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sampels: 4", "line 4: unknown key `sampels`. Did you mean `samples`"),
        ("samples: many", "line 4: `samples` is 'many'. .* valid integer"),
        ("samples: 1.000", "line 4: .*ambiguous"),
        ("eval: {chunks: 1.000}", "line 4: .*ambiguous"),
        ("eval: {chunk_tokens: 16.000}", "line 4: .*ambiguous"),
        ("chunks: 4", "line 4: .*belongs under `eval`"),
        ("eval: {chunk: 4}", "line 4: .*Did you mean `chunks`"),
        ("eval: wiki.txt", "line 4: `eval` should be true, false, or keys"),
        ("min_same_top: 90", "line 4: .*0.9 or 90%"),
        ("max_kld: .nan", "line 4: `max_kld`"),
        ("max_kld:", "line 4: `max_kld` is empty"),
        ("upload: true", "line 4: .*OWNER/NAME"),
        ("upload: a/{modle}", "line 2: .*Did you mean `model`"),
        ("upload: a/{recipe}", "line 2: .*Name a recipe"),
        ("recipe: []", "line 2: the list of recipes is empty"),
        ("recipe: [a, ~]", "line 2: the list of recipes is empty"),
        ("recipe: a\n    recipes: [b]", "line 5: .*Keep one"),
        ("imatrix: data\\a.dat", "line 2: .*backslash"),
        ("calib: a.txt:colum=x", "line 4: .*Did you mean `column`"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"jobs:\n  - source: a/b\n    output: c\n    {line}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("jobs: []", "`jobs`"),
        ("- source: a/b", "line 1: the file is .* valid dictionary"),
        ("job: [{}]", "Did you mean `jobs`"),
        ("jobs:\n  - source: a/b", "line 2: `output` is missing"),
        ("jobs:\n  - {source: [a/b, c/d], output: c}", "line 2: `source` should be"),
        ("defaults:\n  rounding: best\njobs: [{source: a/b, output: c}]", "line 2: `rounding`"),
    ],
)
def test_a_wrong_shape_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_the_documented_list_reads_and_its_keys_are_all_documented(tmp_path):
    page = (EXAMPLES.parent / "docs" / "serving.md").read_text()
    jobs = read(tmp_path, page.split("```yaml")[1].split("```")[0])
    assert [job.output.name for job in jobs] == ["SmolLM2-135M-Instruct-gguf"] * 2
    own_keys = {*JobSettings.model_fields, *EvalSettings.model_fields} - ExportOptions.model_fields.keys()
    assert [key for key in own_keys if f"`{key}`" not in page] == []


@pytest.mark.parametrize("first", ["Nightly exports", "```yaml"])
def test_a_title_or_a_code_fence_is_refused_with_advice(tmp_path, first):
    with pytest.raises(InputError, match=r"line [13]: not valid YAML .*start a title with #"):
        read(tmp_path, f"{first}\n\njobs:\n  - source: a/b\n    output: c\n")
