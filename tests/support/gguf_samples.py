"""Recipes, tokenizers and GGUF sources for the GGUF tests."""

import json

import gguf
import ml_dtypes
import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

import fp4mix
from tests.support.tiny_tokenizer import VOCAB_SIZE

TEXT = (
    "The harbour opened in 1874, and by 1902 it's said that 12,345 ships had come and gone.\n\n"
    "  def total(items):\n\treturn sum(item.price * 100 for item in items)  # THE END\n"
    "Grüße aus Köln; 你好，世界! They'll go north, then west,   then home again.\n"
)
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = {
    "llama-bpe": LLAMA3_WORDS,
    "smaug-bpe": LLAMA3_WORDS,
    "qwen2": LLAMA3_WORDS.replace("{1,3}", ""),
    "tekken": TEKKEN_WORDS,
}
TOKENIZER_KINDS = (*WORDS, "llama", "gemma4")


def write_recipe(folder, number_format, **more):
    """One format for everything, without data."""
    rules = [{"match": "*", "format": number_format}]
    path = folder / f"all-{number_format}.yaml"
    path.write_text(
        json.dumps({"version": 1, "target": "gguf", "rules": rules, "rounding": "search", **more})
    )
    return path


def export_file(source, output, recipe, **options):
    """The path of the model file."""
    variant = fp4mix.export_model(source, output, recipe=recipe, **options).variant
    return next(path for path in output.glob(f"*-{variant}.gguf") if not path.name.startswith("imatrix"))


def write_tokenizer(folder, kind):
    """Train a tokenizer on TEXT, built like that of the models that llama.cpp calls `kind`."""
    special = ["<unk>", "<bos>", "<eos>", "<|tool_call>"]
    trained = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    if kind in WORDS:
        split = pre_tokenizers.Split(Regex(WORDS[kind]), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        trained.pre_tokenizer, trained.decoder = (
            pre_tokenizers.Sequence([split, to_bytes]),
            decoders.ByteLevel(),
        )
        settings = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        trained.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split("\n", "isolated"), pre_tokenizers.Metaspace()]
        )
        settings = {
            "special_tokens": special + [f"<0x{byte:02X}>" for byte in range(256)],
            "limit_alphabet": 40,
        }
    trained.train_from_iterator(
        [TEXT], BpeTrainer(vocab_size=VOCAB_SIZE - 4, show_progress=False, **settings)
    )
    tokenizer = trained if kind in WORDS else _with_byte_fallback(trained, kind, special)
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"}))
    return tokenizer


def _with_byte_fallback(trained, kind, special):
    model = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    tokenizer = Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    spaces = normalizers.Replace(" ", "▁")
    if kind == "gemma4":
        tokenizer.normalizer, tokenizer.pre_tokenizer = (
            spaces,
            pre_tokenizers.Split(" ", "merged_with_previous"),
        )
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    return tokenizer


def write_moe_source(path, **splitting):
    """A BF16 file of an architecture that fp4mix does not know, by the gguf package. Returns its tensors."""
    shapes = {"token_embd.weight": (40, 256), "output_norm.weight": (256,), "output.weight": (40, 256)}
    for layer in range(2):
        inside = {
            "attn_norm.weight": (256,),
            "attn_qkv.weight": (96, 256),
            "attn_qkv.bias": (96,),
            "attn_output.weight": (256, 48),
            "ssm_conv1d.weight": (64, 32),
            "ffn_gate_inp.weight": (3, 256),
            "ffn_up_exps.weight": (3, 64, 256),
            "ffn_down_exps.weight": (3, 256, 64),
        }
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in inside.items()}
    writer = gguf.GGUFWriter(path, "novelmoe", **splitting)
    writer.add_block_count(2)
    writer.add_file_type(32)
    writer.add_token_list([b"\xff\xfe", *(f"t{index}".encode() for index in range(39))])
    writer.add_key_value(
        "novelmoe.small_numbers", [1, 2], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT16
    )
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        tensors[name] = (0.1 * random.standard_normal(shape)).astype(ml_dtypes.bfloat16).astype(np.float32)
        kind = gguf.GGMLQuantizationType.F32 if len(shape) == 1 else gguf.GGMLQuantizationType.BF16
        writer.add_tensor(name, gguf.quantize(tensors[name], kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors
