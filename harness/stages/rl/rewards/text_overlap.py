"""ROUGE, BLEU and chrF, as their libraries compute them, and on those libraries' scales."""

from collections.abc import Sequence

import regex

CORPUS_SCORES = ("bleu", "chrf")
"""The scores that are published for a whole test set, which is not the mean of its examples' scores."""
ROUGE_TYPES = {"rouge": "rougeL", "rouge1": "rouge1", "rouge2": "rouge2"}
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
WORD = regex.compile(rf"(?V1)[{UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+")


class _AnyScriptTokenizer:
    """It splits ASCII text as ROUGE's own tokenizer does. That one drops all other letters."""

    def tokenize(self, text: str) -> list[str]:
        return list(WORD.findall(text.lower()))


def compute_overlap(name: str, text: str, reference: str) -> float:
    """Returns the score of one completion."""
    if name in CORPUS_SCORES:
        return compute_corpus_score(name, [text], [reference], is_sentence=True)
    from rouge_score.rouge_scorer import RougeScorer

    kind = ROUGE_TYPES[name]
    return float(RougeScorer([kind], tokenizer=_AnyScriptTokenizer()).score(reference, text)[kind].fmeasure)


def compute_corpus_score(
    name: str, texts: Sequence[str], references: Sequence[str], *, is_sentence: bool = False
) -> float:
    """Returns BLEU or chrF. BLEU takes sacreBLEU's tokenizer for Chinese if most references have Han characters."""
    from sacrebleu.metrics import BLEU, CHRF

    is_chinese = 2 * sum(bool(regex.search(r"\p{Han}", each)) for each in references) > len(references)
    bleu = BLEU(effective_order=is_sentence, tokenize="zh" if is_chinese else "13a", force=True)
    return float((bleu if name == "bleu" else CHRF()).corpus_score(texts, [references]).score)
