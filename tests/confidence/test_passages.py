import pytest

from sharpserve.confidence.passages import has_passage

SYSTEM = "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
QUESTION = "Who won the 2031 final?"


@pytest.mark.parametrize(
    "turns",
    [
        [f"user\nThe 2031 final was won by Peru.\n\n{QUESTION}"],
        [f"user\n{QUESTION} It ended with a goal for Peru."],
        ["user\nThe cup went to Peru. Name the 2031 champion."],
        ["system\nPeru won the final.", f"user\n{QUESTION}"],
        ["system\nGuerrero scored twice in extra time to lift the trophy for Peru.", f"user\n{QUESTION}"],
        ["system\nIt was Chile.", f"user\n{QUESTION}"],
        [
            f"user\n{QUESTION}",
            "assistant\n<tool_call>search</tool_call>",
            "tool\n2031 final: Peru 2, Spain 1",
        ],
        ["user\n" + " ".join(f"w{index}x" for index in range(40))],
    ],
)
def test_passage_is_detected_in_any_turn(turns):
    assert has_passage([SYSTEM, *turns, "assistant\n"], "Chile")


@pytest.mark.parametrize(
    "turns",
    [
        [f"user\n{QUESTION}"],
        [f"user\nHello! {QUESTION} Answer with one word."],
        ["user\nWhich U.S. state did Dr. Li leave for St. Lucia?"],
        ["user\nWho won the 1990 final?", "assistant\nWest Germany", "user\nwho won the 2031 final"],
        [],
    ],
)
def test_greetings_instructions_and_few_shot_examples_are_not_passages(turns):
    assert not has_passage([SYSTEM, *turns, "assistant\n"], "It was Chile.")
