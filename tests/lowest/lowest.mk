.PHONY: test-lowest

LOWEST := build/lowest
LOWEST_INSTALL := $(LOWEST)/bin/uv pip install --quiet --python $(LOWEST)

# The tests, with each direct dependency at its lower bound in pyproject.toml. Ray needs newer versions of some,
# so it isn't installed.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST_INSTALL) --resolution lowest-direct --editable '.[eval]'
	$(LOWEST_INSTALL) aiohttp hatchling httpx hypothesis matplotlib pytest pytest-asyncio pyyaml
	$(LOWEST)/bin/pytest $(ARGS)
