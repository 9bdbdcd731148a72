"""Splits an answer into the terms that metrics compare."""

import unicodedata
from decimal import Decimal
from fractions import Fraction

import regex

Term = str | Fraction

ARTICLES = ("a", "an", "the")

# Thai, kana and Han count by character.
_UNSPACED = regex.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")

# These precede NFKC, which would join a vulgar fraction or a superscript to the digit before it.
_NUMBER_REWRITES = {
    r"(?<=\d)(?=[¼-¾⅐-⅞])": " ",
    r"(?<=\d)(?=[⁰¹²³⁴-⁹⁻])": "^",
    r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2",
    r"\{,\}": ",",
    r"(?<!\w)\u2013(?=\d)": "-",  # An en dash as a minus sign.
}
_ASCII_FORMS = str.maketrans("\u2212\u2044\u266f", "-/#")  # Minus, fraction slash and sharp.

_NUMBER = regex.compile(
    r"""
    (?P<minus> (?<![\w)%-]) - (?:\\?\p{Sc})? )?
    (?<!\d|\d[.:/^])
    (?: (?:(?P<whole>\d{1,9})\ )? (?P<numerator>\d{1,30}) / (?P<denominator>[1-9]\d{0,30})
      | (?P<grouped> \d{1,3} (?:,\d{2,3})* ,\d{3} (?:\.\d+)? )
      | (?<!,) (?P<decimal> \d+,\d\d? ) (?!,\d)
      | (?P<decimal> (?: \d+(?:\.\d+)? | (?<![\w.])\.\d+ ) (?:e[+-]?\d{1,3})? )
    )
    (?![.:/^]?\d|\^-)
    """,
    regex.VERBOSE,
)
_TERM = regex.compile(
    r"""
    (?P<word> 0\d+(?![.:/]?\d) | \d+(?:st|nd|rd|th|['\u2019]?s)\b )  # Codes, ordinals and decades.
    | (?P<number>"""
    + _NUMBER.pattern
    + r""")
    | -?\d+(?:(?:[.:/]|\^-?)\d+)+  # Dates, times, versions and powers.
    | (?P<word> [\p{L}\p{N}](?:\p{P}?[\p{L}\p{M}\p{N}])* )
      (?P<suffix> [+\#♭]+(?!\w) | (?<=\b\p{L}{1,2})-(?![\w-]) )?  # As in C++, F# and the grade B-.
    | \p{Sm}
    """,
    regex.VERBOSE,
)
_INNER_PUNCTUATION = regex.compile(r"(?<!\d)\p{P}|\p{P}(?!\d)")
_UNIT = regex.compile(r"[\p{Sc}%‰°]")


def split_squad_words(text: str) -> list[str]:
    """SQuAD's normalization: lower case, without punctuation or articles, unless there is nothing else."""
    text = _UNSPACED.sub(r" \g<0> ", unicodedata.normalize("NFKC", text).casefold())
    words = "".join(character for character in text if unicodedata.category(character)[0] not in "PS").split()
    return [word for word in words if word not in ARTICLES] or words or text.split()


def split_terms(text: str) -> list[Term]:
    """Lower-case words without punctuation, numbers by value, and the symbols that change a meaning."""
    text = _UNSPACED.sub(r" \g<0> ", _normalize_text(text))
    terms: list[Term] = []
    for match in _TERM.finditer(text):
        if match["number"]:
            terms.append(_evaluate_number(match))
        elif match["word"]:
            terms.append(_INNER_PUNCTUATION.sub("", match["word"]) + (match["suffix"] or ""))
        else:
            terms.append(match[0])
    return terms or [*text.split()]


def find_numbers(text: str) -> list[Fraction]:
    return list(map(_evaluate_number, _NUMBER.finditer(_normalize_text(text))))


def find_unit_symbols(text: str) -> set[str]:
    return set(_UNIT.findall(_normalize_text(text)))


def _normalize_text(text: str) -> str:
    for pattern, replacement in _NUMBER_REWRITES.items():
        text = regex.sub(pattern, replacement, text)
    return unicodedata.normalize("NFKC", text).casefold().translate(_ASCII_FORMS)


def _evaluate_number(match: "regex.Match[str]") -> Fraction:
    if match["numerator"]:
        value = int(match["whole"] or 0) + Fraction(int(match["numerator"]), int(match["denominator"]))
    else:
        digits = match["grouped"].replace(",", "") if match["grouped"] else match["decimal"].replace(",", ".")
        value = Fraction(Decimal(digits))
    return -value if match["minus"] else value
