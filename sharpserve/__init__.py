"""An OpenAI-compatible inference server that decodes from the model's own hidden states."""

from typing import TYPE_CHECKING

__all__ = ["LLM"]

if TYPE_CHECKING:
    from sharpserve.offline.llm import LLM
else:

    def __getattr__(name: str) -> type:
        """Imports `LLM` on first use, since it imports torch, which takes seconds."""
        if name != "LLM":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from sharpserve.offline.llm import LLM

        return LLM
