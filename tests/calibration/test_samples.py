import csv
import gzip
import io
import json
import shutil
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp4mix.calibration.data import samples, text_records
from fp4mix.calibration.data.files import read_records
from fp4mix.calibration.data.rows import read_row
from fp4mix.calibration.data.samples import load_samples
from fp4mix.calibration.data.selection import cut, interleave
from fp4mix.calibration.data.tokenizer import evaluation_chunks, load_tokenizer
from fp4mix.checkpoint.store import FolderStore
from fp4mix.errors import InputError
from fp4mix.recipes.schema import CalibrationSettings
from tests.support.tiny_tokenizer import END_OF_TURN, PLAIN_CHAT_TEMPLATE, make_tokenizer, write_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
CONFIG = {"vocab_size": 384, "max_position_embeddings": 1024}
TEXTS = [
    'Café, "quoted"; and more.',
    "Two\nlines, 語.",
    "A third text that is rather longer than the others.",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Why?"},
    {"role": "assistant", "content": "Because."},
]
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
AGENT = [
    *CHAT[:2],
    {"role": "assistant", "content": None, "reasoning_content": "Look it up.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Sleet."},
    CHAT[2],
]
STRICT_TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}{% endif %}
[{{ message.role }}]{{ message.content }}{% endfor %}"""


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def decoded(found):
    tokenizer = make_tokenizer()
    return [tokenizer.decode(sample.input_ids.tolist(), skip_special_tokens=False) for sample in found]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    write_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def load(model, tmp_path):
    def load(name, content=None, options="", samples=8, seq_len=32, config=CONFIG):
        path = tmp_path / f"mes données {name}"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        data = name if name == "builtin" else f"{path}{options}"
        wanted = CalibrationSettings(data=data, samples=samples, seq_len=seq_len)
        return load_samples(wanted, FolderStore(model), config)

    return load


ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CELLS = [["id", "text"], *([index, text] for index, text in enumerate(TEXTS))]
SAVED = {
    "bom.jsonl": lines(ROWS).encode("utf-8-sig"),
    "utf16.JSONL": lines(ROWS).encode("utf-16"),
    "crlf.jsonl": lines(ROWS).replace("\n", "\r\n\r\n").strip(),
    "capitals.jsonl": lines(ROWS).replace('"text"', '"Text "'),
    "blank.jsonl": lines([{"text": " "}, *ROWS, {"text": None}]),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "renamed.jsonl.txt": lines(ROWS),
    "version.txt": lines([{"version": 1}, *ROWS]),
    "comma.csv": table(CELLS),
    "excel.csv": ("sep=;\n" + table([["ID", "Text"], *CELLS[1:], ["", ""]], delimiter=";")).encode(
        "utf-8-sig"
    ),
    "tab.tsv": table(CELLS, delimiter="\t").encode("utf-16"),
    "single.csv": table([row[1:] for row in CELLS]),
    "a[1].jsonl.gz": gzip.compress(lines(ROWS).encode()),
    "utf16.csv.gz": gzip.compress(table(CELLS, delimiter=";").encode("utf-16")),
    "title.csv": "Texts, as of March\n\n" + table(CELLS),
    "comment.csv": "# columns: id, text\n" + table(CELLS, delimiter=";"),
    "index.tsv": table([["", "text"], *CELLS[1:]], delimiter="\t"),
    "footer.csv": table([*CELLS, ["3 rows"]]),
    "comment.jsonl": "// Three texts\n" + lines(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_rows_are_the_same_however_they_were_saved(load, name):
    assert load(name, SAVED[name]).digest == load("clean.jsonl", lines(ROWS)).digest


def test_parquet_and_dataset_folders_give_the_same_rows(load, tmp_path):
    import datasets

    clean = load("clean.jsonl", lines(ROWS)).digest
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS}), tmp_path / "mes données a.parquet")
    assert load("a.parquet", options=":column=Body").digest == clean
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "mes données saved")
    assert load("saved").digest == clean
    (tmp_path / "mes données set").mkdir()
    (tmp_path / "mes données set" / "test.jsonl").write_text(lines(ROWS))
    (tmp_path / "mes données set" / "validation.jsonl").write_text(lines(ROWS[:1]))
    assert load("set", options=":split=test").digest == clean
    with pytest.raises(InputError, match=r"no split `train`, only: .*test"):
        load("set")


def test_a_stream_is_read_only_as_far_as_needed(load, tmp_path):
    (tmp_path / "mes données set").mkdir()
    (tmp_path / "mes données set" / "train-0.jsonl").write_text(lines(ROWS * 200))
    (tmp_path / "mes données set" / "train-1.jsonl").write_bytes(b"caf\xe9 noir")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "SCANNED_CHARACTERS", 0)
        assert len(load("set", samples=2)) == 2
    with pytest.raises(InputError, match=r"train-1\.jsonl, line 1: .*not UTF-8"):
        load("set", samples=2)


def test_short_data_is_used_whole_with_a_warning(load):
    found = load("a.jsonl", lines(ROWS))
    given = [token for text in TEXTS for token in (*make_tokenizer().encode(text).ids, END_OF_TURN)]
    assert sorted(token for sample in found for token in sample.input_ids) == sorted(given)
    assert {len(sample.input_ids) for sample in found[:-1]} == {32}
    assert found.warnings == (
        f"The calibration data gives {len(found)} of the 8 samples asked for ({found.tokens} tokens). "
        "All of it is used.",
    )
    assert found.sources[0].name == "mes données a.jsonl"


def test_plain_text_does_not_depend_on_how_it_was_saved(load):
    text = "\n".join(TEXTS * 5)
    windows = ("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-16")
    assert load("a.txt", windows).digest == load("b", text).digest != load("c", text.upper()).digest


@pytest.mark.parametrize("kind", ["txt", "jsonl"])
def test_samples_come_from_all_over_a_sorted_file(load, kind):
    texts = [letter * 200 for letter in "ABCD" for _ in range(500)]
    found = load(f"a.{kind}", "\n".join(texts) if kind == "txt" else lines(texts), samples=64, seq_len=64)
    assert [len(sample.input_ids) for sample in found] == [64] * 64
    assert set("".join(decoded(found[:32]))) >= set("ABCD")
    assert not found.warnings


def test_token_ids_are_used_as_they_are_without_a_tokenizer(load, model):
    shutil.rmtree(model)
    rows = [
        {"input_ids": list(range(40))},
        {"input_ids": ["7", 8.0]},
        {"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1]},
        {"input_ids": [9]},
    ]
    found = load("a.jsonl", lines(rows), samples=3)
    assert [sample.input_ids.tolist() for sample in found] == [list(range(40)), [7, 8], [5, 6]]
    assert "1 samples are longer than 32" in found.warnings[0]
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        load("builtin")


def test_every_layout_of_a_conversation_goes_through_the_template(load):
    speakers = {"system": "System", "user": "human", "assistant": "gpt"}
    rows = [
        {"messages": CHAT},
        {"Conversations": [{"from": speakers[turn["role"]], "value": turn["content"]} for turn in CHAT]},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]},
        {"system": "Be brief.", "instruction": "Why?", "input": "", "output": "Because."},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
    ]
    expected = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in CHAT)
    for row in rows:
        assert decoded(load("a.jsonl", lines([row]), seq_len=512)) == [expected]
    assert decoded(load("a.csv", table([["messages"], [json.dumps(CHAT)]]), seq_len=512)) == [expected]


@pytest.mark.parametrize("template", ["own", PLAIN_CHAT_TEMPLATE, STRICT_TEMPLATE, None], ids=range(4))
def test_no_template_loses_part_of_a_conversation(load, model, template):
    if template is None:
        (model / "chat_template.jinja").unlink()
    elif template != "own":
        (model / "chat_template.jinja").write_text(template)
    found = load(
        "a.jsonl", lines([{"messages": AGENT, "tools": [{"name": "forecast"}]}]), samples=1, seq_len=999
    )
    (text,) = decoded(found)
    for part in ("Be brief.", "forecast", "Why?", "Look it up.", "weather", "Oslo", "Sleet.", "Because."):
        assert part in text
    assert ("<parameter=city>" in text) == (template == "own") == (not found.warnings)
    assert len(load("builtin", samples=4)) == 4


THOUGHT = [*CHAT[1:2], CHAT[2] | {"reasoning_content": "Ponder."}]
CUTTING_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"


@pytest.mark.parametrize("reply", [THOUGHT[1], CHAT[2] | {"content": "<think>\nPonder.\n</think>\nBecause."}])
def test_a_template_that_cuts_reasoning_keeps_the_last_and_owns_up_to_the_rest(load, model, reply):
    (model / "chat_template.jinja").write_text(CUTTING_TEMPLATE)
    whole = "[user]Why?[assistant]<think>\nPonder.\n</think>\nBecause."
    one = load("a.jsonl", lines([{"messages": [CHAT[1], reply]}]), samples=1, seq_len=999)
    assert decoded(one) == [whole]
    assert "leaves" not in str(one.warnings)
    earlier = CHAT[2] | {"reasoning_content": "Muse."}
    two = load("a.jsonl", lines([{"messages": [CHAT[1], earlier, CHAT[1], reply]}]), samples=1, seq_len=999)
    assert decoded(two) == ["[user]Why?[assistant]\nBecause." + whole]
    assert "leaves some turns' reasoning out of 1 conversations" in two.warnings[-1]


def test_a_template_that_ignores_the_system_turn_or_the_tools_is_named(load, model):
    template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    found = load("a.jsonl", lines([{"messages": CHAT, "tools": [{"name": "forecast"}]}]), samples=1)
    assert ["the list of tools" in found.warnings[0], "the system turn" in found.warnings[1]] == [True, True]


@pytest.mark.parametrize("saved", ["in files", "in the config"])
def test_named_templates_are_chosen_as_transformers_chooses(load, model, saved):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = {"default": PLAIN_CHAT_TEMPLATE, "tool_use": tokenizer.chat_template}
    (model / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(model, save_jinja_files=saved == "in files")
    judge = transformers.AutoTokenizer.from_pretrained(model)
    for tools in (None, [{"name": "forecast"}]):
        found = load("a.jsonl", lines([{"messages": CHAT, "tools": tools}]), samples=1, seq_len=999)
        assert decoded(found) == [judge.apply_chat_template(CHAT, tools=tools, tokenize=False)]
        assert ("forecast" in decoded(found)[0], found.warnings) == (bool(tools), ())


@pytest.mark.parametrize(
    "text", ['{"a": 1} is JSON.', '{"text": "a"}\nis a row.', '{"Hello", she said.', '{"a": 1}']
)
def test_prose_may_start_like_json(load, text):
    assert decoded(load("a.txt", text, seq_len=99)) == [text + "<|im_end|>"]


@pytest.mark.parametrize("name", ["a.tsv", "a.csv"])
def test_in_a_single_column_separators_are_text(load, name):
    texts = ["One, two", "Three; four, five"]
    assert load(name, "\n".join(["text", *texts])).digest == load("a.jsonl", lines(texts)).digest


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("#id,text\n1,hello\n2,text\n3,world", ["hello", "text", "world"]),
        ("# id,text\n1,question\n2,world", ["question", "world"]),
        ("# columns: id, text\nid,text\n1,hello", ["hello"]),
        ("id,text\na,text\nb,world", ["text", "world"]),
        ('text\nquestion\n"f(\na, text, b)"', ["question", "f(\na, text, b)"]),
    ],
)
def test_a_row_or_comment_that_names_a_column_is_not_the_header(tmp_path, content, texts):
    (tmp_path / "a.csv").write_text(content)
    assert [record["text"] for _, record in read_records(tmp_path / "a.csv")] == texts


def test_a_row_may_lack_the_columns_that_are_not_used(load):
    assert (
        load("a.csv", "prompt,completion,answer\np,c").digest
        == load("b.csv", "prompt,completion\np,c").digest
    )


def test_a_table_need_not_quote_its_quotes(load):
    texts = ['"Yes," she said.', '"An open quote', "Plain."]
    found = load("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert found.digest == load("a.jsonl", lines(texts)).digest


def test_a_few_bad_rows_are_counted_and_the_warning_holds_no_path(load, tmp_path, caplog):
    bad = '{"text": "open}\n{"text": ""}\nnull\n{"messages": [{"role": "usr", "content": "a"}]}\n'
    found = load("a.jsonl", lines(ROWS) + bad + lines(ROWS) + '{"text": "cut sh', samples=2)
    assert found.digest == load("clean.jsonl", lines(ROWS * 2), samples=2).digest
    assert found.warnings == (
        "Of 11 calibration rows, some were passed over: 2 empty; 3 broken, the first at "
        "mes données a.jsonl, line 4.",
    )
    assert "line 4: the row that starts here is not valid JSON" in caplog.text
    assert len(load("a.jsonl", "oops\n" + lines([{"input_ids": [1, 2]}] * 3), samples=1)) == 1


def test_a_template_cannot_bring_in_todays_date(load, model):
    (model / "chat_template.jinja").write_text("{{ strftime_now('%f') }}" + PLAIN_CHAT_TEMPLATE)
    assert load("a.jsonl", lines([{"messages": CHAT}])).digest == load("a.jsonl").digest


def test_every_sample_gets_one_start_token(load, model):
    (model / "chat_template.jinja").write_text(STRICT_TEMPLATE)
    found = load("a.jsonl", lines([*ROWS, {"messages": CHAT}]), config=CONFIG | {"model_type": "gemma4"})
    assert len(found) > 2
    assert all(text.rfind("<s>") == 0 for text in decoded(found))


def test_the_built_in_corpus_fills_128_samples_and_keeps_its_order(load):
    found = load("builtin", samples=128, seq_len=512)
    assert [len(sample.input_ids) for sample in found] == [512] * 128
    assert (found.sources[0].name, found.warnings) == ("builtin", ())
    assert decoded(load("builtin", samples=16, seq_len=512)) == decoded(found[:16])


def test_samples_fit_the_models_positions(load):
    found = load("a.txt", "word " * 999, seq_len=512, config={"text_config": {"max_position_embeddings": 64}})
    assert {len(sample.input_ids) for sample in found} == {64}
    assert "has 64 positions" in found.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b}\n{"text": c}', "line 3: .*not valid JSON.*2 of 3 rows"),
        ("a.jsonl", '{"text": "a"\n{"text": "c"}', "line 1: .*not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txet": "b"}', "line 2: .*only: txet.*:column=NAME"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: .*appears twice"),
        ("a.jsonl", '{"text": 5}', "line 1: `text` should be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*half of a character"),
        ("a.jsonl", '{"input_ids": [1]}\n{"input_ids": [384]}', "line 2: token 384 is outside"),
        ("a.jsonl", '{"input_ids": [1, -100]}', "line 1: .*holds '-100'"),
        ("a.jsonl", '{"input_ids": [1]}\n{"text": "a"}', "line 2: .*Keep to one kind"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "line 1: .*'usr'"),
        ("a.jsonl", '{"messages": [{"role": "user", "contnt": "a"}]}', "line 1: .*no `content`"),
        ("a.jsonl", '{"text": ' + "[" * 2000, "line 1: .*nested too deeply"),
        ("a.jsonl", "\n\n", "holds no text"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: .*cut short"),
        ("a.json", '["a"]\n["b"]', "line 2: more follows"),
        ("a.csv", "Title\nbody\na", "line 1: the header has no `text` column"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d', "line 4: this row has 3 cells"),
        ("a.json", '[{"text": "a"},\n{"text": b},\n{"text": "c"}, "d"]', "line 2: .*not valid JSON"),
        ("a.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-20], "cannot be read as JSON"),
        ("a.txt", "語 is a word".encode("utf-16-le"), "nor UTF-16 with a byte-order mark"),
        ("a.txt", "Ж is a letter".encode("utf-16-be"), "nor UTF-16 with a byte-order mark"),
        ("a.jsonl", lines([{"input_ids": [1] * 1025}]), "line 1: .*1,025 tokens.* 1,024 positions"),
        ("a.csv", "prompt,response\na,b\n1 row", "line 3: this row has 1 cells"),
        ("a.csv", "Text\nid,text\n1,a", "line 1: either this or line 2 could be the header"),
        ("a.csv", "Text,\n,\nid,text\n1,a", "line 1: either this or line 3"),
        ("a.csv", "Conversations\nOf March\nid,text\n1,a", "line 1: either this or line 3"),
        ("a.csv", "Prompts, text, 2026\nid,text\n1,a", "line 1: either this or line 2"),
        ("a.txt", lines([{"content": "a"}] * 2), "line 1: .*only: content.*:column=NAME"),
        ("a.csv", "text,Text\na,b", "line 1: two columns"),
        ("a.parquet", "text", "cannot be read as Parquet"),
        ("a.txt", b"one\ncaf\xe9 noir", "line 2: .*Save the file as UTF-8"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("absent.jsonl", None, "does not exist"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_data_is_named(load, name, content, message):
    with pytest.raises(InputError, match=f"mes données {name}.*{message}"):
        load(name, content)


@seeded
@given(st.lists(st.text(max_size=12), max_size=30), st.sampled_from([None, 1]), st.booleans())
def test_json_rows_and_their_lines_survive_any_buffer_boundary(tmp_path, monkeypatch, texts, indent, array):
    monkeypatch.setattr(text_records, "MAX_ROW_CHARACTERS", 170)
    monkeypatch.setattr(text_records, "_TEXT_PIECE", 7)
    rows = [{"text": text} for text in texts]
    content = (
        json.dumps(rows, indent=indent) if array else "\n".join(json.dumps(r, indent=indent) for r in rows)
    )
    (tmp_path / "a.json").write_text(content)
    records = list(read_records(tmp_path / "a.json"))
    assert [record for _, record in records] == rows
    assert all("{" in content.split("\n")[int(where.split()[-1]) - 1] for where, _ in records)


@seeded
@given(st.lists(st.text('ab,;"\n\té', min_size=1)), st.sampled_from(",;\t"))
def test_csv_cells_survive(tmp_path, texts, delimiter):
    rows = [["id", "text"], *enumerate(texts)]
    (tmp_path / "a.csv").write_bytes(table(rows, delimiter=delimiter).encode())
    assert [record["text"] for _, record in read_records(tmp_path / "a.csv")] == texts


WORDS = ["text", "messages", "input_ids", "role", "user", "content", "image", "type", "tool_calls", "name"]
WORDS += ["prompt", "completion", "system", "tools", "arguments", "from", "function_call", "value", "[1]"]
WORDS += ["chosen", "history", "segments", "metadata", "functions", "reasoning", "tool", "input"]


@settings(seeded, max_examples=300)
@given(
    st.recursive(
        st.none() | st.integers(-1, 1) | st.sampled_from(WORDS),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4)
        ),
        max_leaves=10,
    )
)
def test_any_record_is_a_row_or_refused_with_its_place(tmp_path, value):
    for record in (value, {"messages": [value]}, {"messages": [{"role": "user", "content": [value]}]}):
        try:
            row = read_row(record, "here", None, tmp_path)
        except InputError as error:
            assert str(error).startswith("here: ")
        else:
            assert row is None or sum(map(bool, (row.text, row.messages, row.input_ids))) == 1


@seeded
@given(st.lists(st.lists(st.integers(0, 9))), st.integers(1, 9))
def test_cutting_keeps_every_token(documents, length):
    runs, end = cut(documents, length)
    assert all(len(run) == length for run in runs) and len(end) < length
    assert Counter(token for run in [*runs, end] for token in run) == sum(map(Counter, documents), Counter())


@seeded
@given(st.lists(st.integers(0, 40), min_size=1, max_size=5))
def test_every_prefix_holds_each_groups_share(sizes):
    order = interleave([[group] * size for group, size in enumerate(sizes)])
    assert len(order) == sum(sizes)
    for length in range(1, len(order) + 1):
        for group, size in enumerate(sizes):
            share = size / len(order)
            assert abs(order[:length].count(group) - length * share) <= 1 + len(sizes) * share


def test_the_tokenizer_is_tokenizer_json_whatever_class_is_named(model):
    splitting = make_tokenizer()
    steps = [tokenizers.pre_tokenizers.Split("e", "isolated"), splitting.pre_tokenizer]
    splitting.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    expected = splitting.encode("the tree").ids
    splitting.enable_truncation(2)
    splitting.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert load_tokenizer(FolderStore(model), {}).encode("the tree") == expected
    assert expected != make_tokenizer().encode("the tree").ids


def test_evaluation_chunks_follow_llama_perplexity(model):
    plain = load_tokenizer(FolderStore(model), CONFIG)
    a, b, c, d, e = plain.encode("ABCDE")
    assert evaluation_chunks("ABCDE\n", plain, 2).tolist() == [[a, b], [c, d]]
    assert evaluation_chunks("ABCDE\n", plain, 2, 1).tolist() == [[a, b]]
    assert END_OF_TURN not in evaluation_chunks("A<|im_end|>B", plain, 2)
    with pytest.raises(InputError, match="has 5 tokens"):
        evaluation_chunks("ABCDE", plain, 6)
    (model / "tokenizer_config.json").write_text('{"bos_token": "<s>", "add_bos_token": true}')
    starting = load_tokenizer(FolderStore(model), CONFIG)
    assert evaluation_chunks("ABCDE\n", starting, 2).tolist() == [[1, a], [1, c], [1, e]]


def test_a_wrong_or_damaged_tokenizer_is_named(load, model):
    with pytest.raises(InputError, match="the model has 100 embeddings"):
        load("builtin", config={"vocab_size": 100})
    (model / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match="tokenizer of model cannot be loaded"):
        load("builtin")
