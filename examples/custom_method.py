"""A decoding method that is registered from user code.

python examples/custom_method.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from pydantic import Field
from torch import Tensor

from sharpserve import LLM
from sharpserve.decoding import LogitsContext, Method, MethodRequirements, ModelInfo, register_method


@register_method
class LayerEnsemble(Method):
    """Mixes in the logits of the layers before the last, to prefer tokens on which the late layers agree."""

    method: str = "layer_ensemble"
    # The other fields are settings, which a request can override.
    weight: float = Field(0.3, ge=0, le=1)
    layer_count: int = Field(2, ge=1)

    def get_requirements(self, model: ModelInfo) -> MethodRequirements:
        return MethodRequirements(layers=tuple(range(model.num_layers)[-self.layer_count :]))

    def process_logits(self, batch: LogitsContext) -> Tensor:
        layer_logits = batch.lm_head.compute_logits(batch.hidden_states)  # [rows, layers, vocab_size]
        # Adding to `batch.logits` preserves the request's grammar, bias and penalties.
        return batch.logits + self.weight * (layer_logits.mean(1) - batch.raw_logits)


def main(model: str) -> None:
    llm = LLM(model)
    messages = [{"role": "user", "content": "Who wrote Emma?"}]
    for decoding in ("plain", "layer_ensemble", {"method": "layer_ensemble", "weight": 0.6}):
        [completion] = llm.chat([messages], decoding=decoding, temperature=0, max_tokens=16)
        print(f"{decoding}: {completion.choices[0].message.content!r}")


if __name__ == "__main__":
    main(sys.argv[1])
