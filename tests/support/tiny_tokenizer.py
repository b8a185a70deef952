"""A small byte-level BPE tokenizer with Nemotron's control tokens and chat conventions."""

import json
import string

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 384
# At Bolt's ids where its config names them.
CONTROL_TOKENS = [
    *("<unk>", "<s>", "</s>"),
    *(f"<SPECIAL_{index}>" for index in range(3, 10)),
    *("<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<tool_response>", "</tool_response>", "<image>", "<img>", "</img>"),
]
# Single tokens that survive `skip_special_tokens`.
PLAIN_TAGS = CONTROL_TOKENS[12:18]
END_OF_TURN = CONTROL_TOKENS.index("<|im_end|>")

CHAT_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' ~ (tools | tojson) ~ '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' ~ message.reasoning_content ~ '</think>' }}{% endif %}
    {%- if message.content is string %}{{ message.content }}
    {%- else %}
        {%- for part in message.content or [] %}
            {{- part.text if part.type == 'text' else '<image>\n' }}
        {%- endfor %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '<tool_call>\n<function=' ~ function.name ~ '>\n' }}
        {%- for name, value in (function.arguments.items() if function.arguments is mapping else []) %}
            {{- '<parameter=' ~ name ~ '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think></think>' if enable_thinking is false else '<think>\n') }}
{%- endif %}
""".strip()

PLAIN_CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ (message.content or '') ~ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


def make_tokenizer():
    tokens = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    merges += [(first, second) for first in "etaoinsrh" for second in "etaoinsrh"]
    merges = merges[: VOCAB_SIZE - len(tokens)]
    tokens += [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(token, special=token not in PLAIN_TAGS, normalized=False) for token in CONTROL_TOKENS]
    )
    return tokenizer


def write_tokenizer(folder, reasoning=True):
    make_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "pad_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "model_max_length": 4096,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE if reasoning else PLAIN_CHAT_TEMPLATE)
