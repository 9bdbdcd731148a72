"""The response of /v1/completions."""

from sharpserve.server.outputs.choices import ChoicesRenderer
from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.outputs.logprobs import CompletionLogprobs
from sharpserve.server.schemas.completions import CompletionRequest
from sharpserve.server.serialization import Json


class CompletionRenderer(ChoicesRenderer):
    id_prefix = "cmpl-"
    response_object = chunk_object = "text_completion"

    def __init__(self, generation: Generation, body: CompletionRequest) -> None:
        super().__init__(generation, body.stream_options)
        processed = generation.processed_request
        texts = [text for text in processed.prompt_texts for _ in range(body.n)]
        self._choices_per_prompt = body.n
        self._prompt_lists: dict[int, Json] = {}  # By prompt index. Its choices share the entries.
        self._pending_echoes = dict(enumerate(texts)) if body.echo else {}
        self._logprobs = [
            CompletionLogprobs(processed.token_bytes_table, generation.choice_requests[index], len(text))
            for index, text in enumerate(texts)
            if body.logprobs is not None
        ]

    def render_choice(self, output: CompletionOutput) -> Json:
        echo = self._pending_echoes.pop(output.index, None)
        logprobs = self._render_logprobs(output, include_prompt=echo is not None) if self._logprobs else None
        return {
            "index": output.index,
            "text": (echo or "") + output.text,
            "logprobs": logprobs,
            "finish_reason": "content_filter" if output.refusal else output.finish_reason,
            **self.render_confidence(output),
        }

    def render_stream_start(self) -> str:
        return ""

    def render_stream_delta(self, delta: CompletionOutput) -> str:
        choice = self.render_choice(delta)
        has_content = choice["text"] or delta.finish_reason or self._logprobs or "confidence" in choice
        return self.render_chunk(choice) if has_content else ""

    def _render_logprobs(self, output: CompletionOutput, *, include_prompt: bool) -> Json:
        logprobs, prompt_index = self._logprobs[output.index], output.index // self._choices_per_prompt
        if not include_prompt:
            return logprobs.build_output_lists(output)
        if prompt_index not in self._prompt_lists:
            self._prompt_lists[prompt_index] = logprobs.build_prompt_lists(output.prompt_logprobs)
        prompt_lists, output_lists = self._prompt_lists[prompt_index], logprobs.build_output_lists(output)
        return {name: prompt_lists[name] + items for name, items in output_lists.items()}
