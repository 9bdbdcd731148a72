"""The body of a text completion."""

from sharpserve.server.schemas.common import ChoiceFields, Items, TokenId, TopLogprobs


class CompletionRequest(ChoiceFields):
    unsupported = ChoiceFields.unsupported | {"documents": ([],), "grounding": (False,), "tools": ([],)}

    prompt: str | Items[TokenId] | Items[str | Items[TokenId]]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str | list[int]]:
        match self.prompt:
            case [str() | list(), *_]:
                return self.prompt  # type: ignore[return-value]
        return [self.prompt]  # type: ignore[list-item]
