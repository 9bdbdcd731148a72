"""Converts the prefill-only requests, /v1/confidence and /v1/activations, to engine requests."""

from dataclasses import replace

from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.errors import InvalidRequestError
from sharpserve.server.inputs.processor import InputProcessor, ProcessedRequest, rename_error_params
from sharpserve.server.schemas.common import ModelFields
from sharpserve.server.schemas.inspection import ActivationsRequest, ConfidenceRequest
from sharpserve.server.serialization import Json, generate_id

_PREFILL_ONLY = SamplingParams(max_tokens=0)


def process_confidence_request(processor: InputProcessor, body: ConfidenceRequest) -> ProcessedRequest:
    """The engine prefills exactly the prompt and output tokens of a generation of the last message."""
    messages = body.messages[:-1]
    text, _ = processor.render_chat_prompt(messages, body)
    prompt = processor.encode_chat(text, body.add_special_tokens)
    output_ids = _encode_last_message(processor, body, text, prompt)
    decoding = processor.resolve_decoding(body, generates_tokens=False)
    contrast_prompt = processor.build_contrast_chat_prompt(decoding, messages, body)
    if not prompt:
        raise InvalidRequestError("The messages before the answer have no tokens.", "messages")
    decoding.prompt_length = decoding.prompt_length or len(prompt)
    request = EngineRequest(
        prompt=prompt + output_ids,
        contrast_prompt=contrast_prompt and contrast_prompt + output_ids,
        method=decoding.method,
        prompt_length=decoding.prompt_length,
        logprob_start_len=len(prompt),
        confidence=True,
        grounding=body.grounding,
    )
    processed = _finalize_request(processor, body, request, decoding.serialize())
    if not body.grounding:
        return processed
    grounding = processor.build_grounding_context(body, decoding, prompt)
    return replace(processed, grounding=grounding, scored_content=body.messages[-1].text)


def process_activations_request(processor: InputProcessor, body: ActivationsRequest) -> ProcessedRequest:
    processor.parse_method_suffix(body.model)
    text, _ = processor.render_chat_prompt(body.messages, body)
    prompt, token = processor.encode_chat(text, body.add_special_tokens), body.token
    token_ids = (
        processor.encoder.encode(token, add_special_tokens=False) if isinstance(token, str) else [token]
    )
    if not token_ids:
        raise InvalidRequestError("token: The text has no tokens.", "token")
    request = EngineRequest(
        prompt=prompt,
        method=processor.model.resolve_method("plain"),
        logprob_start_len=1 if body.whole_prompt else max(len(prompt) - body.positions, 0) + 1,
        target_token_id=token_ids[0],
    )
    return _finalize_request(processor, body, request, decoding={})


def _finalize_request(
    processor: InputProcessor, body: ModelFields, request: EngineRequest, decoding: Json
) -> ProcessedRequest:
    request = replace(
        request, sampling=_PREFILL_ONLY, cache_salt=body.cache_partition, group_id=generate_id("group_")
    )
    with rename_error_params(prompt="messages"):
        processor.model.validate_request(request)
    return ProcessedRequest(
        body.model or processor.model_name, [request], processor.token_bytes_table, decoding
    )


def _encode_last_message(
    processor: InputProcessor, body: ConfidenceRequest, prompt_text: str, prompt: list[int]
) -> list[int]:
    """The result ends with the turn's EOS token."""
    eos_ids = processor.model.eos_token_ids
    options = body.model_copy(update={"add_generation_prompt": False})
    conversation_text, _ = processor.render_chat_prompt(body.messages, options)
    conversation_ids = processor.encode_chat(conversation_text, body.add_special_tokens)
    if conversation_ids[: len(prompt)] == prompt:
        token_ids = conversation_ids[len(prompt) :]
    else:  # Some templates render the earlier turns differently once an assistant turn follows.
        text = processor.chat_template.render_as_generated(body.messages[-1], prompt_text)
        last_eos = [token_id for token_id in conversation_ids if token_id in eos_ids][-1:]
        token_ids = processor.encode_chat(text, False) + last_eos
    for length, token_id in enumerate(token_ids, start=1):
        if token_id in eos_ids:
            return token_ids[:length]
    return token_ids + sorted(eos_ids)[:1]
