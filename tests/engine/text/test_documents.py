"""Where a request's documents go in its conversation."""

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from sharpserve.engine.text.documents import Document, add_documents

DOCUMENTS = [Document("One.\n"), Document("Two.", "Bridge", "kb-7")]
TEXT = 'Use this information to respond:\n\n"""\nOne.\n"""\n\n"""\nBridge\nTwo.\n"""'
SYSTEM, USER, TOOL = ({"role": role, "content": "Go."} for role in ("system", "user", "tool"))


def build_tokenizer(chat_template):
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=chat_template)


@pytest.mark.parametrize("template", ["{{ messages }}", "Cite the documents. {{ messages }}"])
def test_they_precede_the_last_user_message(template):
    tokenizer = build_tokenizer(template)
    expected = [USER, {"role": "user", "content": f"{TEXT}\n\nGo."}, TOOL]
    assert add_documents([USER, USER, TOOL], DOCUMENTS, tokenizer) == (expected, {})
    assert add_documents([SYSTEM], DOCUMENTS, tokenizer) == ([SYSTEM, {"role": "user", "content": TEXT}], {})


def test_a_template_that_renders_documents_gets_them_as_a_variable():
    tokenizer = build_tokenizer("{% for document in documents %}{{ document.text }}{% endfor %}")
    documents = [{"title": "", "text": "One.\n"}, {"title": "Bridge", "text": "Two."}]
    assert add_documents([USER], DOCUMENTS, tokenizer) == ([USER], {"documents": documents})
