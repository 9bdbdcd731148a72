.PHONY: test-playground playground-screenshot

# Both need Chromium: on PATH, or named in CHROMIUM.
test-playground: $(INSTALLED)
	$(BIN)/pytest -m browser tests/playground $(ARGS)

playground-screenshot: $(INSTALLED)
	$(BIN)/python -m tests.playground.screenshot $(ARGS)
