"""Every container gives the same rows, and every layout the right turns."""

import bz2
import csv
import gzip
import json
import lzma
import shutil
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

import fp4mix
from fp4mix.calibration.data.rows import read_row
from fp4mix.calibration.data.samples import load_samples
from fp4mix.checkpoint.store import FolderStore
from fp4mix.cli import run
from fp4mix.errors import InputError
from fp4mix.evaluation.text import load_text
from fp4mix.recipes.schema import CalibrationSettings
from tests.support.exports import write_samples
from tests.support.tiny_tokenizer import write_tokenizer


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, parameter):
    return {"type": "function", "function": {"name": name, "parameters": {parameter: {"type": "string"}}}}


SYSTEM, ASK, REPLY = turn("system", "Be brief."), turn("user", "Why?"), turn("assistant", "Because.")
THOUGHT = REPLY | {"reasoning_content": "Ponder."}
TIDE, FERRY = call("tide", port="Oban"), call("ferry", day=3)
CALLING, RESULT = turn("assistant", "", tool_calls=[TIDE]), turn("tool", '{"metres": 2}')
# Keys that only some turns, tools and rows have, and text that pandas would take for a missing value.
ROWS = [
    {"messages": [ASK, THOUGHT]},
    {"messages": [ASK, CALLING, RESULT, REPLY], "tools": [tool("tide", "port")]},
    {"messages": [ASK, turn("assistant", None, tool_calls=[FERRY])], "tools": [tool("ferry", "day")]},
    {"text": "NA"},
    {"prompt": [SYSTEM, ASK], "completion": [REPLY]},
]
COLUMNS = {
    key: [row.get(key) for row in ROWS] for key in ("messages", "tools", "text", "prompt", "completion")
}


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def write_csv(path):
    with path.open("w", newline="") as file:
        cells = [
            [json.dumps(cell) if isinstance(cell, list) else cell for cell in row]
            for row in zip(*COLUMNS.values(), strict=True)
        ]
        csv.writer(file).writerows([COLUMNS, *cells])


def write_folder(path):
    (path / "more").mkdir(parents=True)
    (path / "a[1].jsonl").write_bytes(as_lines(ROWS[:2]))
    (path / "more" / "b.jsonl.gz").write_bytes(gzip.compress(as_lines(ROWS[2:])))
    for name in ("._a.jsonl", "README.md", "dev-notes.txt", "LICENSE.txt", "requirements.txt"):
        (path / name).write_text("Not data.")
    return path


def write_among_others(path):
    path.mkdir()
    (path / "train.jsonl").write_bytes(as_lines(ROWS))
    for name in ("notes.txt", "sources.txt", "test.csv", "dev.csv", "plot.png"):
        (path / name).write_text("text\nNot these.")


def write_archive(kind):
    def write(path):
        packed = shutil.make_archive(path.parent / "packed", kind, write_folder(path.parent / "loose"))
        shutil.move(packed, path)

    return write


def write_with_card(path):
    path.mkdir()
    (path / "rows.jsonl").write_bytes(as_lines(ROWS))
    (path / "train.jsonl").write_bytes(as_lines(ROWS[:1]))
    (path / "README.md").write_text("---\nconfigs:\n- {config_name: all, data_files: rows.jsonl}\n---\n")


def save_to_disk(path):
    import datasets

    datasets.Dataset(pyarrow.table(COLUMNS)).save_to_disk(path, num_shards=2)


def save_splits_as_json(path):
    import datasets

    columns = {key: datasets.Json() for key in COLUMNS} | {"text": datasets.Value("string")}
    rows = datasets.Dataset.from_dict(COLUMNS, datasets.Features(columns))
    datasets.DatasetDict(train=rows, train_small=rows.select([0])).save_to_disk(path)


def compressed(compress):
    return lambda path: path.write_bytes(compress(as_lines(ROWS)))


CONTAINERS = {
    "a.json": lambda path: path.write_text(json.dumps(ROWS, indent=1)),
    "a.csv": write_csv,
    "a[1].jsonl.gz": compressed(gzip.compress),
    "a*.JSONL.BZ2": compressed(bz2.compress),
    "a.xz": compressed(lzma.compress),
    "a.jsonl.zst": compressed(lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    "a.zip": write_archive("zip"),
    "a.tar.gz": write_archive("gztar"),
    "folder[1]": write_folder,
    "a.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.table(COLUMNS), path),
    "among others": write_among_others,
    "card": write_with_card,
    "saved": save_to_disk,
    "splits": save_splits_as_json,
}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    write_tokenizer(model)

    def load(data):
        found = load_samples(CalibrationSettings(data=data, samples=1, seq_len=2000), FolderStore(model), {})
        assert not found.warnings
        return found[0].input_ids.tolist()

    return load


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_tokens(tmp_path, tokens, name):
    (tmp_path / "plain.jsonl").write_bytes(as_lines(ROWS))
    CONTAINERS[name](tmp_path / name)
    assert tokens(tmp_path / name) == tokens(tmp_path / "plain.jsonl")


def test_plain_text_is_the_same_compressed_or_in_a_folder(tmp_path, tokens):
    text = b"One line,\n\nand another.\n"
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.txt").write_bytes(text)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text))
    assert tokens(tmp_path / "a.txt.gz") == tokens(tmp_path / "set") == tokens(tmp_path / "set" / "a.txt")


def said(speaker, value):
    return {"from": speaker, "value": value}


HUMAN, EXCHANGE = said("human", "Why?"), [ASK, REPLY]
OPENAI_CALL = {"name": "tide", "arguments": '{"port": "Oban"}'}
LAYOUTS = {
    "OpenCodeReasoning": ({"input": "Why?", "output": "Because.", "solution": "pass"}, EXCHANGE),
    "OpenMathReasoning": (
        {"problem": "Why?", "generated_solution": "Because.", "expected_answer": "4"},
        EXCHANGE,
    ),
    "Llama-Nemotron": (
        {"input": [ASK], "output": "Because.", "reasoning": "on", "system_prompt": "Be brief."},
        [SYSTEM, *EXCHANGE],
    ),
    "Nemotron": ({"messages": [ASK | {"tool_calls": []}, THOUGHT], "metadata": "{}"}, [ASK, THOUGHT]),
    "cnn_dailymail": ({"article": "News.", "highlights": "Short.", "id": "1"}, "News."),
    "Alpaca with history": (
        {"instruction": "Why?", "input": "", "output": "Because.", "history": [["Hi.", "Hello."]]},
        [turn("user", "Hi."), turn("assistant", "Hello."), *EXCHANGE],
    ),
    "another history": ({"question": "Why?", "answer": "Because.", "history": "Edited twice"}, EXCHANGE),
    "a history of words": ({"question": "Why?", "answer": "Because.", "history": ["x", "y"]}, EXCHANGE),
    "a reply in JSON": (
        {"instruction": "Why?", "output": '{"from":"USD","value":3}'},
        [ASK, turn("assistant", '{"from":"USD","value":3}')],
    ),
    "a refusal": ({"messages": [ASK, turn("assistant", None, refusal="no")]}, [ASK, turn("assistant", "")]),
    "Alpaca preference": ({"instruction": "Why?", "chosen": "Because.", "rejected": "No."}, EXCHANGE),
    "ShareGPT preference": (
        {"conversations": [HUMAN], "chosen": said("gpt", "Because."), "rejected": said("gpt", "No.")},
        EXCHANGE,
    ),
    "ShareGPT call": (
        {
            "conversations": [
                HUMAN,
                said("function_call", json.dumps(OPENAI_CALL)),
                said("observation", '{"metres": 2}'),
            ]
        },
        [ASK, CALLING, RESULT],
    ),
    "ShareGPT calls after thought": (
        {
            "conversations": [
                said(
                    "function_call", f"<think>Hm.</think>{json.dumps([TIDE['function'], FERRY['function']])}"
                )
            ]
        },
        [turn("assistant", "", reasoning_content="Hm.", tool_calls=[TIDE, FERRY])],
    ),
    "legacy function_call": (
        {
            "messages": [
                ASK,
                turn("assistant", None, function_call=OPENAI_CALL),
                turn("function", {"metres": 2}),
            ]
        },
        [ASK, CALLING, RESULT],
    ),
    "OpenOrca": (
        {"system_prompt": "Be brief.", "question": "Why?", "response": "Because."},
        [SYSTEM, *EXCHANGE],
    ),
    "context_qa": (
        {"article": "News.", "question": "Why?", "answer": "Because."},
        [turn("user", "Why?\n\nNews."), REPLY],
    ),
    "segments": ({"segments": [{"label": False, "text": "One "}, {"label": True, "text": "two"}]}, "One two"),
    "prompt alone": ({"prompt": "Why?", "id": 1}, [ASK]),
    "turns alone": ({"prompt": [ASK]}, [ASK]),
    "preference": ({"prompt": [ASK], "chosen": [REPLY], "rejected": [turn("assistant", "No.")]}, EXCHANGE),
    "prompt twice": ({"prompt": "Why?", "chosen": EXCHANGE, "rejected": [ASK]}, EXCHANGE),
    "implicit prompt": ({"chosen": EXCHANGE, "rejected": [ASK]}, EXCHANGE),
    "implicit prompt in text": ({"chosen": "Yes.", "rejected": "No."}, "Yes."),
    "steps": (
        {"prompt": "Why?", "completions": ["A.", "B."], "labels": [True, False]},
        [ASK, turn("assistant", "A.\nB.")],
    ),
    "a column of reasoning": (
        {"question": "Why?", "reasoning": "Ponder.", "answer": "Because."},
        [ASK, THOUGHT],
    ),
    "a part of reasoning": (
        {
            "messages": [
                turn(
                    "assistant",
                    [{"type": "thinking", "thinking": "Ponder."}, {"type": "text", "text": "Because."}],
                )
            ]
        },
        [THOUGHT],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_public_layouts_are_read(name):
    record, expected = LAYOUTS[name]
    row = read_row(record, "here", None, None)
    assert (list(row.messages) or row.text) == expected


def test_tools_are_found_wherever_datasets_keep_them():
    tide = tool("tide", "port")
    for place in (
        {"tools": json.dumps([tide])},
        {"metadata": json.dumps({"tools": [tide]})},
        {"functions": [tide["function"]]},
    ):
        assert read_row({"messages": EXCHANGE} | place, "here", None, None).tools == (tide,)


def test_a_reply_under_an_unknown_name_is_not_dropped():
    with pytest.raises(InputError, match="only: prompt, rejoinder"):
        read_row({"prompt": "Why?", "rejoinder": "Because."}, "here", None, None)


@pytest.mark.parametrize(
    "line",
    [
        "export S O --recipe a --recipe b",
        "plan S --imatrix a --imatrix b",
        "eval O --source S --text a --text b",
        "verify O --source a --source b",
        "upload O acme/model --variant a --variant b",
    ],
)
def test_a_second_input_is_refused_not_dropped(line, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # As paths, so that none could be taken for a Hub id.
    assert run([f"./{word}" if word in "SO" else word for word in line.split()]) == 2
    assert "is given more than once" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["chat.jsonl", "chat.jsonl.txt", "chat.csv", "chat.parquet"])
def test_eval_does_not_score_rows_as_text(tmp_path, name):
    (tmp_path / name).write_bytes(as_lines(ROWS))
    with pytest.raises(InputError, match="holds rows of data"):
        load_text(tmp_path / name)


def test_eval_scores_prose_that_starts_like_json_as_it_is(tmp_path):
    (tmp_path / "a.txt").write_text(text := '{"text": "a"} is a row.\n\n')
    assert load_text(tmp_path / "a.txt").content == text


def test_plan_counts_token_ids_as_long_as_they_are(tiny, tmp_path):
    rows = write_samples(tmp_path, [[5] * 900] * 8)
    short, stated = (fp4mix.plan_export(tiny("llama"), **rows, seq_len=length) for length in (16, 900))
    built_in = fp4mix.plan_export(tiny("llama"), samples=8, seq_len=16)
    assert short.peak_memory_bytes == stated.peak_memory_bytes > built_in.peak_memory_bytes


def test_plan_refuses_data_that_the_export_would_without_torch(tiny, tmp_path):
    write_samples(tmp_path, [[5] * 1_000_000])
    (tmp_path / "body.csv").write_text("id,body\n1,a")
    script = """
import sys
from fp4mix.cli import run
print([run(["plan", sys.argv[1], "--calib", name]) for name in ("absent.jsonl", "samples.jsonl", "body.csv")])
print({"torch", "transformers", "datasets"} & set(sys.modules))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tiny("llama")], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split("\n")[:2] == ["[2, 2, 2]", "set()"], done.stderr
    for cause in ("absent.jsonl does not exist", "line 1: this row is 1,000,000 tokens", "no `text` column"):
        assert cause in done.stderr
