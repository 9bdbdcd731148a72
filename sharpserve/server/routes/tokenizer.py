"""/tokenize, /detokenize and /tokenizer_info, as in vLLM."""

from functools import partial

from fastapi import Request, Response

from sharpserve.errors import InvalidRequestError
from sharpserve.server import limits
from sharpserve.server.http.responses import build_json_response
from sharpserve.server.http.router import create_router
from sharpserve.server.inputs.processor import InputProcessor
from sharpserve.server.schemas.tokenizer import DetokenizeRequest, TokenizeRequest
from sharpserve.server.state import ServerState

router = create_router()


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, request: Request) -> Response:
    return await ServerState.from_connection(request).run_admitted(
        request, body, partial(_tokenize, body=body)
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
    return await ServerState.from_connection(request).run_admitted(
        request, body, partial(_detokenize, body=body)
    )


@router.get("/tokenizer_info")
async def get_tokenizer_info(request: Request) -> Response:
    model = ServerState.from_connection(request).require_input_processor().model
    tokenizer = model.tokenizer
    special_tokens = {
        name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")
    }
    return build_json_response(
        special_tokens
        | {
            "tokenizer_class": type(tokenizer).__name__,
            "chat_template": tokenizer.chat_template,
            "vocab_size": model.vocab_size,
            "model_max_length": model.max_model_len,
        }
    )


def _tokenize(processor: InputProcessor, body: TokenizeRequest) -> Response:
    processor.parse_method_suffix(body.model)
    if body.prompt is not None and body.messages is None:
        tokens = processor.encoder.encode(
            body.prompt, add_special_tokens=body.add_special_tokens is not False
        )
    elif body.messages is not None and body.prompt is None:
        text, _ = processor.render_chat_prompt(body.messages, body)
        tokens = processor.encode_chat(text, bool(body.add_special_tokens))
    else:
        raise InvalidRequestError("Send either prompt or messages.", "prompt")
    token_strings = (
        processor.model.tokenizer.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    )
    return build_json_response(
        {
            "count": len(tokens),
            "max_model_len": processor.model.max_model_len,
            "tokens": tokens,
            "token_strs": token_strings,
        }
    )


def _detokenize(processor: InputProcessor, body: DetokenizeRequest) -> Response:
    processor.parse_method_suffix(body.model)
    vocab_size = processor.model.vocab_size
    if max(body.tokens, default=0) >= vocab_size:
        raise InvalidRequestError(
            f"tokens has an id outside the vocabulary, 0 to {vocab_size - 1}.", "tokens"
        )
    if sum(map(len, map(processor.token_bytes_table.get_bytes, body.tokens))) > limits.MAX_DETOKENIZED_BYTES:
        message = f"The text would exceed the limit of {limits.MAX_DETOKENIZED_BYTES} bytes."
        raise InvalidRequestError(message, "tokens", "response_too_large")
    text = processor.model.tokenizer.decode(body.tokens)
    return build_json_response({"prompt": text})
