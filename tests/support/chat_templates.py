"""Minimal chat templates in each family's format, written for these tests, and a tokenizer for each."""

from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

EOS = "<eos>"


class Family(NamedTuple):
    template: str
    special_tokens: str  # Separated by spaces.
    has_reasoning: bool = False
    max_calls: int = 3


def build_template(assistant_turn, *, preamble="{{ tools | tojson }}", header="<assistant>"):
    return (
        preamble + "{% for m in messages %}{% if m.role == 'assistant' %}" + header + assistant_turn + EOS
        + "{% else %}<{{ m.role }} {{ m.tool_call_id }}>{{ m.content }}{{ m.tools }}{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}" + header + "{% endif %}"
    )  # fmt: skip


def build_call_loop(call, separator="", opening="", closing=""):
    return (
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
        + f"{{{{ {opening!r} if loop.first else {separator!r} }}}}{call}{{{{ {closing!r} if loop.last }}}}"
        + "{% endfor %}"
    )


def build_reasoning(start, end, key="reasoning_content"):
    return f"{{{{ {start!r} ~ m.{key} ~ {end!r} if m.{key} }}}}"


_ARGUMENTS = "{{ f.arguments | tojson }}"
_THINK = build_reasoning("<think>\n", "\n</think>\n\n")
_THINK_TOKENS = "<think> </think> <tool_call> </tool_call>"
_XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>"
)
_GEMMA_MACRO = (
    '{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for key, item in v | dictsort %}{{ ',' if not loop.first }}{{ key }}:{{ write(item) }}{% endfor %}}"
    "{% elif v is iterable %}[{% for item in v %}{{ ',' if not loop.first }}{{ write(item) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{{ tools | tojson }}"
)
_HARMONY_TURN = (
    build_reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "thinking")
    + "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    + f"<|channel|>commentary json<|message|>{_ARGUMENTS}"
    + "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
)
FAMILIES = {
    "qwen3": Family(
        build_template(_THINK + build_call_loop("<tool_call>\n{{ f | tojson }}\n</tool_call>", "\n")),
        _THINK_TOKENS,
        has_reasoning=True,
    ),
    "qwen3_coder": Family(
        build_template(_THINK + build_call_loop(_XML_CALL, "\n")), _THINK_TOKENS, has_reasoning=True
    ),
    "llama3": Family(
        build_template(build_call_loop('{"name": "{{ f.name }}", "parameters": ' + _ARGUMENTS + "}")),
        "<|python_tag|>",
        max_calls=1,
    ),
    "ministral": Family(
        build_template(build_call_loop("[TOOL_CALLS]{{ f.name }}[ARGS]" + _ARGUMENTS)) + "{# [THINK] #}",
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        has_reasoning=True,
    ),
    "mistral_small": Family(
        build_template(build_call_loop("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _ARGUMENTS)),
        "[TOOL_CALLS] [CALL_ID] [ARGS]",
    ),
    "mistral_nemo": Family(
        build_template(
            build_call_loop('{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', ", ", "[TOOL_CALLS][", "]")
        ),
        "[TOOL_CALLS]",
    ),
    "smollm3": Family(
        build_template("{{ m.content }}", preamble='{{ tools }} Write <tool_call>\n{"name": ...').replace(
            "{{ m.role }} {{ m.tool_call_id }}", "{{ m.role | replace('tool', 'user') }}"
        ),
        f"{_THINK_TOKENS} <tool_response> </tool_response>",
    ),
    "granite3": Family(
        build_template(
            "{{ m.content }}",
            preamble="{{ tools }} Write <|tool_call|> followed by a JSON list."
            "{{ ' Use <think> and </think>, then <response> and </response>.' if thinking }}",
        ),
        "<|tool_call|>",
    ),
    "phi4": Family(
        build_template("{{ m.content }}", preamble="<|/tool|>"), "<|/tool|> <|tool_call|> <|/tool_call|>"
    ),
    "lfm2": Family(
        build_template(_THINK + "{{ m.content }}", preamble="List of tools: {{ tools | tojson }}"),
        "<think> </think> <|tool_call_start|> <|tool_call_end|>",
        has_reasoning=True,
    ),
    "gpt_oss": Family(
        build_template(_HARMONY_TURN, header="<|start|>assistant"),
        "<|start|> <|channel|> <|message|> <|end|> <|constrain|>",
        has_reasoning=True,
        max_calls=1,
    ),
    "gemma4": Family(
        build_template(
            build_reasoning("<|channel>thought\n", "\n<channel|>")
            + build_call_loop("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>"),
            preamble=_GEMMA_MACRO,
        ),
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        has_reasoning=True,
    ),
}


def build_byte_tokenizer(family):
    """One token for each byte, and the family's special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=EOS, chat_template=family.template
    )
    tokenizer.add_tokens(family.special_tokens.split(), special_tokens=True)
    return tokenizer
