"""The responses of the routes that generate no tokens: /v1/confidence and /v1/activations."""

from dataclasses import dataclass

import torch

from sharpserve.server.outputs.completion_output import CompletionOutput
from sharpserve.server.outputs.confidence import serialize_confidence, serialize_token_stats
from sharpserve.server.outputs.generation import Generation
from sharpserve.server.outputs.grounding import render_grounding, score_given_answer
from sharpserve.server.outputs.logprobs import format_token
from sharpserve.server.schemas.inspection import ActivationsRequest
from sharpserve.server.serialization import Json


@dataclass
class ScoringRenderer:
    generation: Generation

    def render_response(self, outputs: list[CompletionOutput]) -> Json:
        processed = self.generation.processed_request
        [output], [request], table = outputs, processed.requests, processed.token_bytes_table
        token_ids = request.prompt[request.logprob_start_len :]
        if processed.grounding:
            score_given_answer(processed.grounding, table, processed.scored_content, token_ids, output)
        scored = zip(token_ids, output.prompt_token_stats, strict=True)
        text_tokens = [(token_id, stats) for token_id, stats in scored if token_id not in table.special_ids]
        return {
            "object": "confidence",
            "model": processed.model_name,
            **serialize_confidence(output.confidence),
            "tokens": [
                serialize_token_stats(token_id, table.get_bytes(token_id, is_first=index == 0), stats)
                for index, (token_id, stats) in enumerate(text_tokens)
            ],
            **render_grounding(output),
            "decoding": processed.decoding,
            "usage": self.generation.usage.serialize(),
        }


@dataclass
class ActivationsRenderer:
    generation: Generation
    body: ActivationsRequest

    def render_response(self, outputs: list[CompletionOutput]) -> Json:
        processed = self.generation.processed_request
        [output], [request], table = outputs, processed.requests, processed.token_bytes_table
        assert request.target_token_id is not None
        position_count = self.body.positions
        first_position = max(0, len(request.prompt) - position_count)
        response = {
            "object": "activations",
            "model": processed.model_name,
            "id": request.target_token_id,
            "token": format_token(table.get_bytes(request.target_token_id)),
            "first_position": first_position,
            "prompt": [
                format_token(table.get_bytes(token_id)) for token_id in request.prompt[first_position:]
            ],
            "logits": [layer[-position_count:] for layer in output.activations],
        }
        if self.body.whole_prompt:
            logits = torch.tensor(output.activations)
            response["logsumexp"] = logits.logsumexp(1).tolist()
            response["entropy"] = torch.special.entr(logits.softmax(1)).sum(1).tolist()
        return response
