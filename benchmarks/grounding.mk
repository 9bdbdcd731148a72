# The grounding benchmarks of docs/evaluation.md. They use DATA, RESULTS and SIZE of results.mk, and resume.

GROUNDING_MODEL ?= HuggingFaceTB/SmolLM2-$(SIZE)-Instruct
GROUNDING_RESULTS ?= $(RESULTS)/grounding-$(SIZE)
grounding_benchmark = $(BIN)/python -m benchmarks.grounding.$(1)

.PHONY: grounding-answers grounding-generate grounding-judge
grounding-answers: grounding-generate
	$(MAKE) grounding-judge ARGS=

grounding-generate: $(INSTALLED)
	$(call grounding_benchmark,generate_answers) $(GROUNDING_MODEL) $(GROUNDING_RESULTS)/answers \
		$(DATA)/squad.jsonl $(DATA)/defacto.jsonl $(ARGS)

grounding-judge: $(INSTALLED)
	$(call grounding_benchmark,judge_answers) $(GROUNDING_RESULTS)/answers $(ARGS)

.PHONY: grounding-second-model grounding-json grounding-overhead
grounding-second-model: $(INSTALLED)
	$(call grounding_benchmark,second_model) $(GROUNDING_MODEL) $(DATA)/ragtruth.jsonl $(GROUNDING_RESULTS)/eval $(ARGS)

grounding-json: $(INSTALLED)
	$(call grounding_benchmark,json_fields) $(DATA)/squad.jsonl $(DATA)/ragtruth.jsonl $(RESULTS)/json-fields.jsonl
	$(BIN)/python -m sharpserve eval $(GROUNDING_MODEL) --grounding-data $(RESULTS)/json-fields.jsonl \
		--out $(GROUNDING_RESULTS)/eval $(ARGS)

grounding-overhead: $(INSTALLED)
	$(call grounding_benchmark,overhead) $(GROUNDING_MODEL) --text $(DATA)/squad.jsonl $(ARGS)
