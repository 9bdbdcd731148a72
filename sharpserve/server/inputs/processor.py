"""Converts a validated body to engine requests. It is CPU-bound, so the server runs it off the event loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from sharpserve.confidence.grounding.quotes import QuoteFinder
from sharpserve.decoding import METHODS
from sharpserve.decoding.methods.grounded import Grounded
from sharpserve.engine.request import EngineRequest, Grammar, SamplingParams
from sharpserve.engine.sampling_defaults import SamplingDefaults
from sharpserve.engine.served_model import ServedModel
from sharpserve.engine.text.detokenizer import Detokenizer, TokenBytesTable, get_token_bytes_table
from sharpserve.engine.text.reasoning_formats import find_open_format
from sharpserve.engine.text.tokenizer import PromptEncoder
from sharpserve.errors import InvalidRequestError
from sharpserve.server.errors import ApiError
from sharpserve.server.inputs import json_schemas
from sharpserve.server.inputs.argument_grammars import find_unquoted_parameters
from sharpserve.server.inputs.chat_template import ChatTemplate
from sharpserve.server.inputs.context_removal import remove_context_from_messages, remove_context_from_texts
from sharpserve.server.inputs.decoding import DecodingConfig, check_grounded_fields, parse_decoding
from sharpserve.server.inputs.request_size import check_input_size, limit_response_size
from sharpserve.server.inputs.structured_output import build_argument_expansions, build_grammar_factory
from sharpserve.server.inputs.tool_formats import ArgumentSyntax
from sharpserve.server.inputs.tools import ToolConfig
from sharpserve.server.outputs.grounding import GroundingContext, Source
from sharpserve.server.outputs.parsers import ParserConfig
from sharpserve.server.outputs.span_checker import ContentChecker
from sharpserve.server.schemas.chat import ChatRequest, Message, TemplateFields
from sharpserve.server.schemas.common import ChoiceFields, MethodFields
from sharpserve.server.schemas.completions import CompletionRequest
from sharpserve.server.schemas.inspection import ConfidenceRequest
from sharpserve.server.serialization import Json, generate_id, to_json


@dataclass(frozen=True)
class ProcessedRequest:
    """The engine requests for one API request, and what is needed to render their outputs."""

    model_name: str
    requests: list[EngineRequest]  # One for each prompt.
    token_bytes_table: TokenBytesTable
    decoding: Json  # The resolved settings, as the response reports them.
    parser_config: ParserConfig | None = None  # None if the output is plain text.
    prompt_texts: Sequence[str] = ()  # Only if the response needs them.
    min_confidence: float | None = None
    grounding: GroundingContext | None = None
    scored_content: str = ""  # The answer that /v1/confidence was given.


@contextmanager
def rename_error_params(**names: str) -> Iterator[None]:
    """Replaces an error's `param` with the field's name in the client's API."""
    try:
        yield
    except InvalidRequestError as error:
        error.param = names.get(error.param or "", error.param)
        raise


class InputProcessor:
    def __init__(self, model: ServedModel, model_name: str) -> None:
        self.model = model
        self.model_name = model_name
        self.token_bytes_table = get_token_bytes_table(model.tokenizer)
        self.encoder = PromptEncoder(model.tokenizer, model.max_model_len)
        self.chat_template = ChatTemplate(model.tokenizer)

    def process_chat(self, body: ChatRequest) -> ProcessedRequest:
        decoding = self.resolve_decoding(body, generates_tokens=body.token_limit != 0)
        if is_grounded := isinstance(decoding.method, Grounded):
            check_grounded_fields(body)
            body = body.model_copy(update={"grounding": True})
        text, tools = self.render_chat_prompt(body.messages, body)
        request = EngineRequest(
            prompt=self.encode_chat(text, body.add_special_tokens),
            contrast_prompt=self.build_contrast_chat_prompt(decoding, body.messages, body),
            method=decoding.method,
            continues_prompt=body.continue_final_message,
        )
        parser_config = self._build_parser_config(body, text, tools)
        schema = body.response_format.output_schema
        if body.ignore_eos and tools and not tools.is_required and schema is None:
            tools = None  # A grammar ends the output at EOS, even while it waits for a tool call.
        create_grammar = build_grammar_factory(self.model, schema, tools, parser_config, body.cache_partition)
        num_top_logprobs = body.top_logprobs if body.logprobs else None
        with rename_error_params(prompt="messages"):
            processed = self._finalize_requests(body, [request], decoding, create_grammar, num_top_logprobs)
        if body.returns_grounding:
            processed = replace(
                processed, grounding=self.build_grounding_context(body, decoding, request.prompt)
            )
        if is_grounded and processed.grounding:
            quote_finder = _build_quote_finder(body, tools, processed.grounding)
            checker = ContentChecker(parser_config, processed.grounding, self.token_bytes_table, quote_finder)
            processed = replace(processed, requests=[replace(processed.requests[0], span_checker=checker)])
        return replace(processed, parser_config=parser_config)

    def process_completion(self, body: CompletionRequest) -> ProcessedRequest:
        decoding = self.resolve_decoding(body, generates_tokens=body.token_limit != 0)
        if isinstance(decoding.method, Grounded):
            message = "The grounded method needs sources. Use /v1/chat/completions or /v1/responses."
            raise InvalidRequestError(message, "decoding")
        create_grammar = build_grammar_factory(
            self.model, body.response_format.output_schema, None, ParserConfig(), body.cache_partition
        )
        requests = [
            EngineRequest(
                prompt=self._encode_prompt(prompt, body) if isinstance(prompt, str) else prompt,
                contrast_prompt=self._build_contrast_prompt(decoding, prompt, body),
                method=decoding.method,
                logprob_start_len=1 if body.echo and body.logprobs is not None else None,
            )
            for prompt in body.prompts
        ]
        processed = self._finalize_requests(
            body, requests, decoding, create_grammar, body.logprobs, echo=body.echo
        )
        if not body.echo and body.logprobs is None:
            return processed
        return replace(processed, prompt_texts=list(map(self._get_prompt_text, body.prompts)))

    def resolve_decoding(self, body: MethodFields, *, generates_tokens: bool) -> DecodingConfig:
        suffix = self.parse_method_suffix(body.model)
        settings = {"method": body.decoding} if isinstance(body.decoding, str) else body.decoding or {}
        if settings.get("method") is None:
            settings = settings | {"method": suffix}
        decoding = parse_decoding(self.model, settings)
        if not generates_tokens and decoding.method.get_requirements(self.model.info).fork_config:
            # There is no token to fork at, and each candidate decodes with `plain`.
            return parse_decoding(self.model, {"method": "plain"})
        return decoding

    def parse_method_suffix(self, model_name: str | None) -> str | None:
        """The method in a name such as org/model:ndad."""
        if not model_name or model_name == self.model_name:
            return None
        name, _, suffix = model_name.rpartition(":")
        if name != self.model_name:
            message = (
                f"The model {model_name[:200]!r} isn't served here. This server has {self.model_name!r}."
            )
            raise ApiError(404, message, param="model", code="model_not_found")
        if suffix not in METHODS:
            message = f"Unknown method {suffix[:200]!r} after the model's name."
            raise InvalidRequestError(f"{message} Use one of: {', '.join(METHODS)}.", "model")
        return suffix

    def render_chat_prompt(
        self, messages: list[Message], options: TemplateFields
    ) -> tuple[str, ToolConfig | None]:
        tools = ToolConfig.from_request(options)
        if tools:
            json_schemas.check_size(tools.build_definitions(), "tools")
        text = self.chat_template.render(messages, options, tools)
        self.encoder.check_text_length(text, "messages")
        return text, tools

    def encode_chat(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.encoder.encode(text, add_special_tokens=add_special_tokens, is_escaped=True)

    def build_contrast_chat_prompt(
        self, decoding: DecodingConfig, messages: list[Message], body: ChatRequest | ConfidenceRequest
    ) -> list[int] | None:
        if not decoding.method.requires_contrast_prompt:
            return None
        if decoding.context or not body.documents:
            messages = remove_context_from_messages(messages, decoding)
        options = body.model_copy(update={"documents": []})
        text = self.chat_template.render(messages, options, ToolConfig.from_request(body))
        return self.encode_chat(text, body.add_special_tokens)

    def build_grounding_context(
        self, body: ChatRequest | ConfidenceRequest, decoding: DecodingConfig, prompt: list[int]
    ) -> GroundingContext:
        """Call it after validation, which limits the sources to the model's context length."""
        sources = [
            Source(document.text, {"document_index": index, "document_id": document.id}, document.title)
            for index, document in enumerate(body.documents)
        ] or [
            Source(message.text, {"message_index": index})
            for index, message in enumerate(body.messages)
            if message.role != "assistant"
        ]
        reason = "the answer continues a given message" if body.continue_final_message else ""
        if decoding.method.get_requirements(self.model.info).steering_intervention:
            reason = "the method changed the hidden states"
        is_json = body.response_format.output_schema is not None
        return GroundingContext(self.model, sources, prompt, is_json=is_json, uncalibrated_reason=reason)

    def _build_contrast_prompt(
        self, decoding: DecodingConfig, prompt: str | list[int], body: CompletionRequest
    ) -> list[int] | None:
        if not decoding.method.requires_contrast_prompt:
            return None
        if not isinstance(prompt, str):
            message = f"The {decoding.method.method} method needs the prompt as text, not token ids."
            raise InvalidRequestError(message, "prompt")
        return self._encode_prompt(remove_context_from_texts([prompt], decoding)[0], body)

    def _encode_prompt(self, text: str, body: CompletionRequest) -> list[int]:
        self.encoder.check_text_length(text, "prompt")
        # An empty prompt gets no BOS, so that it is rejected with every tokenizer.
        return self.encoder.encode(text, add_special_tokens=body.add_special_tokens and bool(text))

    def _get_prompt_text(self, prompt: str | list[int]) -> str:
        """Omits an incomplete UTF-8 character at the end, since the output's text begins with it."""
        if isinstance(prompt, str):
            return prompt
        detokenizer = Detokenizer(self.model.tokenizer, [], stop=(), skip_special_tokens=False)
        return "".join(map(detokenizer.add_token, prompt))

    def _finalize_requests(
        self,
        body: ChoiceFields,
        requests: list[EngineRequest],
        decoding: DecodingConfig,
        create_grammar: Callable[[], Grammar | None],
        num_top_logprobs: int | None,
        *,
        echo: bool = False,
    ) -> ProcessedRequest:
        """Adds the fields that chat and completions share to each prompt's request, and validates it."""
        sampling = _build_sampling_params(body, self.model.sampling_defaults, num_top_logprobs)
        self._validate_confidence_fields(body)
        group_id, cache_salt = generate_id("group_"), body.cache_partition
        requests = [
            replace(
                request,
                n=body.n,
                sampling=self.model.apply_server_settings(sampling),
                prompt_length=decoding.prompt_length,
                group_id=group_id,
                cache_salt=cache_salt,
                confidence=body.returns_confidence,
                grounding=body.returns_grounding,
            )
            for request in requests
        ]
        for request in requests:
            self.model.validate_request(request)
        fork_config = decoding.method.get_requirements(self.model.info).fork_config
        candidate_count = fork_config.num_candidates if fork_config else 1
        check_input_size(requests, candidate_count, len(to_json(body.response_format.output_schema or {})))
        requests = limit_response_size(requests, candidate_count, self.model.max_model_len, echo=echo)
        return ProcessedRequest(
            body.model or self.model_name,
            [replace(request, grammar=create_grammar()) for request in requests],
            self.token_bytes_table,
            decoding.serialize(),
            min_confidence=body.min_confidence,
        )

    def _validate_confidence_fields(self, body: ChoiceFields) -> None:
        if (body.returns_confidence or body.returns_grounding) and body.token_limit == 0:
            message = "With max_tokens 0 there is no output to score. /v1/confidence scores a given answer."
            raise InvalidRequestError(message, "confidence")
        if body.min_confidence is not None and not (body.returns_grounding or self.model.detector.is_fitted):
            message = (
                "min_confidence needs a confidence detector, and this model has none. "
                "Fit one with `sharpserve calibrate MODEL --detector-data triviaqa`."
            )
            raise InvalidRequestError(message, "min_confidence")

    def _build_parser_config(self, body: ChatRequest, prompt: str, tools: ToolConfig | None) -> ParserConfig:
        call_format = self.chat_template.tool_call_format if tools else None
        is_json = body.response_format.output_schema is not None  # A JSON string could contain the trigger.
        open_format = find_open_format(prompt)
        unquoted_parameters = {}
        if tools and call_format and call_format.argument_syntax is ArgumentSyntax.XML:
            expansions = build_argument_expansions(tools, body.cache_partition)
            for function, expansion in zip(tools.functions, expansions, strict=True):
                unquoted_parameters[function.name] = find_unquoted_parameters(expansion)
        markers = self._reasoning_tokens | self._tool_call_tokens if tools else self._reasoning_tokens
        return ParserConfig(
            reasoning_format=open_format or self.chat_template.reasoning_format,
            starts_in_reasoning=open_format is not None,
            tool_call_format=call_format,
            tool_calls_may_follow_text=bool(call_format and call_format.may_follow_text and not is_json),
            function_names=frozenset(function.name for function in tools.functions) if tools else frozenset(),
            unquoted_parameters=unquoted_parameters,
            max_tool_calls=tools.max_calls if tools else 0,
            special_token_markers=markers if body.skip_special_tokens else {},
        )

    @cached_property
    def _reasoning_tokens(self) -> dict[int, str]:
        format_ = self.chat_template.reasoning_format
        return self._find_special_tokens(
            format_.start + format_.label + format_.forced_end + "".join(format_.answer_markers)
        )

    @cached_property
    def _tool_call_tokens(self) -> dict[int, str]:
        return self._find_special_tokens(self.chat_template.tool_call_format.markup)

    def _find_special_tokens(self, markup: str) -> dict[int, str]:
        table = self.token_bytes_table
        texts = {token_id: table.get_bytes(token_id).decode() for token_id in table.special_ids}
        return {token_id: text for token_id, text in texts.items() if text and text in markup}


def _build_quote_finder(
    body: ChatRequest, tools: ToolConfig | None, grounding: GroundingContext
) -> QuoteFinder | None:
    """Messages are never quoted, since they hold instructions and the question too.

    With `tools`, a quote could force a call. With `continue_final_message`, it could start mid-sentence.
    """
    if not body.documents or tools or body.continue_final_message:
        return None
    user_text = next((message.text for message in reversed(body.messages) if message.role == "user"), "")
    return QuoteFinder(grounding.citation_index, user_text)


def _build_sampling_params(
    body: ChoiceFields, defaults: SamplingDefaults, num_top_logprobs: int | None
) -> SamplingParams:
    if body.token_limit is not None and body.min_tokens > body.token_limit:
        raise InvalidRequestError("min_tokens is greater than the limit on output tokens.", "min_tokens")
    resolved = body.override_defaults(defaults)
    return SamplingParams(
        max_tokens=body.token_limit,
        min_tokens=body.min_tokens,
        temperature=resolved.temperature if resolved.top_p else 0.0,  # A top_p of 0 is greedy.
        top_k=max(resolved.top_k, 0),
        top_p=resolved.top_p or 1.0,
        min_p=resolved.min_p,
        seed=body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=resolved.repetition_penalty,
        logit_bias=body.logit_bias,
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
        stop_token_ids=frozenset(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
        skip_special_tokens=body.skip_special_tokens,
        logprobs=num_top_logprobs,
    )
