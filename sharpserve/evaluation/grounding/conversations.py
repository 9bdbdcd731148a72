"""Encodes a conversation and its documents as the server does for a request with thinking off."""

from typing import NamedTuple

from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.text.documents import Document, Turn, add_documents
from sharpserve.engine.text.reasoning_formats import ReasoningFormat, skip_reasoning
from sharpserve.engine.text.tokenizer import ControlTokenEscaper, PromptEncoder
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.tasks.chat_rendering import render_turns


class Conversation(NamedTuple):
    turns: list[Turn]
    documents: list[Document]


class ConversationEncoder:
    def __init__(self, model: ServedModel) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._eos_token_ids = model.eos_token_ids
        if not (tokenizer.chat_template and tokenizer.is_fast):
            raise EvaluationError("Conversations need a model with a chat template and a fast tokenizer.")
        self._encoder = PromptEncoder(tokenizer, model.max_model_len)
        self._escape = ControlTokenEscaper(
            token.content for token in tokenizer.added_tokens_decoder.values() if token.special
        )

    def encode_prompt(
        self, conversation: Conversation, reasoning_format: ReasoningFormat | None = None
    ) -> list[int]:
        """The answer comes next. `reasoning_format` is the one that the model would start itself."""
        turns, variables = self._escape(list(add_documents(*conversation, self._tokenizer)))
        try:
            prompt = render_turns(self._tokenizer, turns, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            last_text = turns[-1]["content"][-40:]
            raise EvaluationError(
                f"The chat template rejected the messages that end with {last_text!r}: {error}"
            ) from None
        prompt = skip_reasoning(prompt, reasoning_format)
        return self._encoder.encode(prompt, add_special_tokens=False, is_escaped=True)

    def encode_response(self, text: str, prompt: list[int]) -> list[int]:
        """It ends with the EOS token that ends the turns of `prompt`, if they have one."""
        eos_tokens = [token for token in reversed(prompt) if token in self._eos_token_ids]
        tokens = self._encoder.encode(self._escape(text), add_special_tokens=False, is_escaped=True)
        return tokens + (eos_tokens or sorted(self._eos_token_ids))[:1]
