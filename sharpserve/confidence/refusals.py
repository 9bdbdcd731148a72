"""Recognizes English sentences and answers that decline to answer."""

import re

from sharpserve.confidence.grounding.segmentation import segment_prose

_REFUSAL = re.compile(
    r"""
    \b(?: I | documents? | texts? | passages? | context | articles? | sources? | information )\b
      [^.,;]{0,40}? (?: \bnot | n't | cannot | \b(?:un|not\ )able\ to ) \ (?:\w+\ )??
      (?: know | sure | say | state | mention | specif | provid | contain | includ | answer | find | determin
        | help | remember | recall | in\ the
        | have\ (?:\w+\ ){0,2}?(?:information|access|answer|details|context) )
    | \bI\ (?: do\ not | don't )\ have\ (?:the\ ability|real-time|personal|current|up-to-date)
    | \bI\ have\ no\ (?: idea | comment | knowledge | way\ of\ knowing )\b
    | \bI (?: \ am | 'm )\ (?: unsure | not\ (?:aware|familiar|certain) )\b
    # "We don't provide refunds" is a claim.
    | \bwe\b [^.,;]{0,40}? (?: \bnot | n't | cannot | \bunable\ to ) \ (?:\w+\ )??
      (?: know | sure | say | answer | determin
        | (?:have|find|provide)\ (?:\w+\ ){0,2}?(?:information|answer) )
    | (?: \bnot | n't ) \ (?:\w+ly\ )?(?: mentioned | specified | stated | (?:provided|given|found)\ in\ the )
    | \bno\ (?:\w+\ )?(?: information | mention | details | answer )\b
    | \b(?: unable\ to\ answer | cannot\ be\ determined | unclear\ from | nothing\ in\ the )\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_CONTRAST = re.compile(r"\b(?:but|however|although)\b", re.IGNORECASE)
# A whole answer without a subject, as a prompt for terse answers elicits.
_TERSE_REFUSAL = re.compile(
    r"\W*(?:sorry\W+)?(?:not sure|unsure|no idea|do(?:n't| not) know|unknown|not known)\W*", re.IGNORECASE
)
# In lower case, unlike a title such as "I Can't Dance".
_FIRST_PERSON = re.compile(r"\bI(?:'m| am| do| don't| have| cannot| can't| could| couldn't)\b")
_APOLOGY = re.compile(r"\b(?:sorry|apolog)", re.IGNORECASE)
_GUESS = re.compile(r"\b(?:I think|I believe|probably|however|as of my)\b", re.IGNORECASE)


def is_refusal(sentence: str) -> bool:
    """Whether an English sentence only says that the answer is unknown. A later "but" starts a claim."""
    matches = list(_REFUSAL.finditer(sentence.replace("\u2019", "'")))
    return bool(matches) and not _CONTRAST.search(sentence, matches[-1].end())


def declines_to_answer(text: str) -> bool:
    """Whether the model starts with a refusal, perhaps after an apology, and offers no guess after it.

    Without sources to speak of, only the first person declines: "God is not mentioned in Esther" is a fact.
    """
    text = text.replace("\u2019", "'")
    if _TERSE_REFUSAL.fullmatch(text):
        return True
    for span in segment_prose(text):
        if _FIRST_PERSON.search(span.text) and is_refusal(span.text):
            return not _GUESS.search(text, span.end)
        if not _APOLOGY.search(span.text):
            break
    return False
