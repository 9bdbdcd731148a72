# docs/deployment.md says what these need, and what they show.
.PHONY: test-docker test-ray bench-ray tiny-tokenizer

test-docker: $(INSTALLED)
	$(BIN)/pytest -rs -m docker tests/deploy $(ARGS)

# Ray runs without a network, so the tiny model's tokenizer is fetched first.
tiny-tokenizer: $(INSTALLED)
	$(BIN)/python -c "from tests.support.tiny_models import *; AutoTokenizer.from_pretrained(SMOLLM)"

test-ray: tiny-tokenizer
	tests/deploy/isolated.sh $(BIN)/python -m pytest -m ray tests/deploy $(ARGS)

bench-ray: tiny-tokenizer
	tests/deploy/isolated.sh $(BIN)/python -m benchmarks.ray_latency $(ARGS)
