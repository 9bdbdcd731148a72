"""The prompts that grounding is fitted on."""

from sharpserve.evaluation.grounding.conversations import Conversation, ConversationEncoder


def test_a_prompt_has_a_fixed_date_and_thinking_off(tiny_engine, monkeypatch):
    """With the current date, a fit that resumes on the next day would compute every state again."""
    tokenizer = tiny_engine.model.tokenizer
    monkeypatch.setattr(tokenizer, "chat_template", "{{ strftime_now('%d %b %Y') }} {{ enable_thinking }}")
    conversation = Conversation([{"role": "user", "content": "Who?"}], [])
    prompt = ConversationEncoder(tiny_engine.model).encode_prompt(conversation)
    assert tokenizer.decode(prompt) == "01 Jan 2025 False"
