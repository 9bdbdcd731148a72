# `make results`: the figures of docs/results.md. It takes several hours on two cores, and resumes where it
# stopped. Each step leaves its tables in RESULTS/STEP.txt, and its JSON and HTML reports in RESULTS/STEP/.

# A directory of TASK.jsonl files. Without one, the tasks are downloaded.
DATA ?=
RESULTS ?= build/results
SIZE ?= 1.7B
SIZES ?= 135M 360M 1.7B
# Flags for every step, such as --device cuda. A --limit here replaces each step's own.
RESULTS_FLAGS ?=

SPLIT := $(RESULTS)/split
tasks = $(foreach task,$(2),$(1) $(if $(DATA),$(task)=$(DATA)/$(task).jsonl,$(task)))
run = mkdir -p $(RESULTS) && COLUMNS=160 $(BIN)/python -m sharpserve $(1) HuggingFaceTB/SmolLM2-$(2)-Instruct \
	--out $(basename $@) --profile-dir $(RESULTS)/profiles $(3) $(RESULTS_FLAGS) > $@.part && mv $@.part $@

PUBLISHED_METHODS := activation ndad sled dola activation_dola
# With the entropy layer of the 1.7B model's `activation`, they all share one forward pass.
SHARED_PASS_METHODS := activation ndad sled dola activation_dola:layer=18
MASK_SIZES := $(foreach count,2 4 16,ndad:masked_layers=$(count):masked_heads=$(count))
RANDOM_MASKS := $(foreach part,heads layers,$(foreach seed,1 2 3,ndad:selection=random_$(part):mask_seed=$(seed)))
with_masked_model = $(foreach mask,$(1),$(mask):alpha=2 $(mask):masked_only=true)
# The few very long contexts would take half of the time.
WITH_CONTEXT := $(call tasks,--data,nq_swap squad) --max-model-len 640
TEST_SPLIT = --data $(SPLIT)/test/$(1).jsonl

flags_triviaqa := $(call TEST_SPLIT,triviaqa) --methods "$(PUBLISHED_METHODS) iti"
flags_nq_open := $(call TEST_SPLIT,nq_open) --methods "$(PUBLISHED_METHODS) iti"
# iti is fitted on part of TruthfulQA, so it is measured apart, on the rest.
flags_truthfulqa_mc := $(call tasks,--data,truthfulqa_mc) --methods "$(SHARED_PASS_METHODS) entropy_only"
flags_truthfulqa_iti := $(call tasks,--data,truthfulqa_mc) --methods iti
flags_gsm8k := $(call tasks,--data,gsm8k) --limit 500 --methods default
flags_context := $(WITH_CONTEXT) --limit 300 --methods context
flags_masked_model := $(call TEST_SPLIT,triviaqa) --limit 300 --methods ndad:masked_only=true
flags_mask_sizes := $(call TEST_SPLIT,triviaqa) --limit 100 --methods "$(call with_masked_model,ndad $(MASK_SIZES)) \
	ndad:alpha=2:global_weight=false ndad:alpha=2:local_weight=false"
flags_random_masks := $(call TEST_SPLIT,triviaqa) --limit 100 --methods "$(call with_masked_model,$(RANDOM_MASKS))"

STEPS := triviaqa nq_open truthfulqa_mc truthfulqa_iti gsm8k context masked_model mask_sizes random_masks
UNTIMED := --no-timed --detectors none

.PHONY: results profiles
results: $(STEPS:%=$(RESULTS)/eval-%.txt)
profiles: $(SIZES:%=$(RESULTS)/calibrate-%.txt)

calibrate_360M := $(call tasks,--check,nq_swap) --check-limit 100 --max-model-len 640 --detector-data none
calibrate_1.7B := --limit 300 --iti-limit 150 --check-limit 50 --detector-data none
.PRECIOUS: $(RESULTS)/calibrate-%.txt
$(RESULTS)/calibrate-%.txt: $(SPLIT)/fit/triviaqa.jsonl $(SPLIT)/fit/nq_open.jsonl
	$(call run,calibrate,$*,--data $< --check $(word 2,$^) $(call tasks,--check,hotpotqa) \
		$(call tasks,--iti-data,truthfulqa_mc) $(calibrate_$*))

$(RESULTS)/eval-%.txt: $(RESULTS)/calibrate-$(SIZE).txt
	$(call run,eval,$(SIZE),$(UNTIMED) $(flags_$*))

# `make confidence`: fits each model's detector, and measures it on held-out questions.
confidence_step = COLUMNS=160 $(BIN)/python -m benchmarks.confidence $(1) HuggingFaceTB/SmolLM2-$(2)-Instruct $(3) \
	--engine-flags '{"profile_dir": "$(RESULTS)/profiles"}' > $@.part && mv $@.part $@
# The number of test questions, and the maximum number of training questions.
split_triviaqa := 1000 1000
split_nq_open := 1000 800
TRAINING_FILES := $(foreach task,triviaqa nq_open,$(SPLIT)/fit/$(task).jsonl)

.PHONY: confidence
confidence: $(SIZES:%=$(RESULTS)/confidence-%.txt) $(RESULTS)/domain-$(SIZE).txt $(RESULTS)/latency-$(SIZE).txt \
	$(RESULTS)/baselines-$(SIZE).txt

.PRECIOUS: $(SPLIT)/fit/%.jsonl $(RESULTS)/detector-%.txt
$(SPLIT)/fit/%.jsonl: | $(INSTALLED)
	$(BIN)/python -m benchmarks.confidence split $(call tasks,,$*) $(SPLIT) $(split_$*)

$(RESULTS)/detector-%.txt: $(TRAINING_FILES)
	$(call run,calibrate,$*,$(TRAINING_FILES:%=--detector-data %) --limit 1000)

$(RESULTS)/confidence-%.txt: $(RESULTS)/detector-%.txt
	$(call confidence_step,table,$*,$(basename $<) $(TRAINING_FILES:$(SPLIT)/fit/%=$(SPLIT)/test/%))

$(RESULTS)/domain-%.txt: $(RESULTS)/detector-%.txt
	$(call confidence_step,domain,$*)

$(RESULTS)/latency-%.txt: $(RESULTS)/detector-%.txt
	$(call confidence_step,latency,$*,$(SPLIT)/test/triviaqa.jsonl)

$(RESULTS)/baselines-%.txt: $(RESULTS)/detector-%.txt
	$(call run,eval,$*,$(call tasks,--data,counterfact) --methods plain --detectors all --limit 200)
