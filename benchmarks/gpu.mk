# These install nothing: they use the project's environment if there is one, and otherwise python3.
GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)
# 16 GB of random weights, which the first benchmark writes.
GPU_MODEL ?= build/llama-3-8b-random

.PHONY: test-gpu bench-gpu profile-gpu report-gpu

# Without a GPU, `make test` runs those of these tests that Triton's interpreter can.
test-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no GPU.")'
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest tests/gpu $(ARGS)

bench-gpu:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m benchmarks.gpu $(GPU_MODEL) $(ARGS)

profile-gpu:
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m benchmarks.gpu_profile $(GPU_MODEL) $(ARGS)

report-gpu:
	$(MAKE) test-gpu bench-gpu profile-gpu
