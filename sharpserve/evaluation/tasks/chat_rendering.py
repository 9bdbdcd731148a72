"""Applies a chat template for `eval` and `calibrate`: with a fixed date, and with thinking turned off."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from sharpserve.engine.text.documents import Turn

# With the current date, prompts and therefore cache keys would change daily.
_TEMPLATE_DATE = datetime(2025, 1, 1)
_DATE_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])(.*?)\1\s*\)""")


def render_turns(tokenizer: PreTrainedTokenizerBase, turns: list[Turn], **variables: Any) -> str:
    """The result ends with the generation prompt. `variables` go to the template."""
    return str(
        tokenizer.apply_chat_template(
            turns,
            chat_template=_freeze_date(tokenizer.get_chat_template()),
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            date_string=_TEMPLATE_DATE.strftime("%d %b %Y"),
            **variables,
        )
    )


@lru_cache(maxsize=8)
def _freeze_date(template: str) -> str:
    """Replaces each `strftime_now` call with its result. transformers passes no functions to a template."""
    return _DATE_CALL.sub(lambda call: f"{call[1]}{_TEMPLATE_DATE.strftime(call[2])}{call[1]}", template)
