"""Samples from the logits unchanged."""

from torch import Tensor

from sharpserve.decoding.base import LogitsContext, Method


class Plain(Method):
    method: str = "plain"

    def process_logits(self, batch: LogitsContext) -> Tensor:
        return batch.logits
