"""The `math` reward."""

import logging
import re
import threading
from fractions import Fraction
from typing import Any

from megarl.rewards.final_answers import final_answers, marked_answers

_SECONDS = 5  # for each parse and comparison
_MOST_RESTATEMENTS = 8
_THOUSANDS = re.compile(r"(?<=\d)(\\,|\{,\}|,\\!)(?=\d{3}\b)")
_DECIMAL = re.compile(r"(?:\\?\$)?\s*(-?(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,6})?)\.?")


def math_reward(response: str, label: str) -> float:
    """1 if the response gives one final answer, and that equals the label's. Otherwise 0.

    An answer that takes seconds to evaluate is wrong too. That limit holds only on the main thread.
    """
    try:
        return score(response, label)
    except TimeoutError:
        return 0.0


def score(response: str, label: Any) -> float:
    """The same, with a `TimeoutError` of its own. A list of labels holds answers that are all right."""
    truths = [_truth(one) for one in (label if isinstance(label, list) else [label])]
    answers = {_THOUSANDS.sub(",", answer).strip() for answer in final_answers(response)}
    if not 0 < len(answers) <= _MOST_RESTATEMENTS:
        return 0.0
    return float(any(all(_equal(truth, answer) for answer in answers) for truth in truths))


def _truth(label: Any) -> str:
    if not isinstance(label, str | int | float) or not str(label).strip():
        raise ValueError(f"a label for `math` must be text or a number, not {label!r:.80}")
    text = str(label).replace("e", "E") if isinstance(label, float) else str(label)
    return (marked_answers(text) or [text])[-1].strip()


def _equal(truth: str, answer: str) -> bool:
    if truth == answer:
        return True
    left, right = _DECIMAL.fullmatch(truth), _DECIMAL.fullmatch(answer)
    if left and right:  # most answers are, and SymPy takes a hundred times as long
        return Fraction(left[1].replace(",", "")) == Fraction(right[1].replace(",", ""))
    if re.search(r"\d(\s|\\[ ,;]|\\q?quad)+\d", answer) and re.fullmatch(r"[\d.,\s-]+", truth):
        return False  # math-verify would add `70 2` up, or join it
    return _equivalent(truth, answer)


def _equivalent(truth: str, answer: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify
    from math_verify.errors import TimeoutException

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # Its limits are alarm signals, which raise an error on any other thread.
    seconds: Any = _SECONDS if threading.current_thread() is threading.main_thread() else None
    try:
        gold, given = (
            parse(
                f"\\boxed{{{text.strip('$')}}}",
                [LatexExtractionConfig()],
                extraction_mode="first_match",
                parsing_timeout=seconds,
                raise_on_error=True,
            )
            for text in (truth, answer)
        )
        return bool(verify(gold, given, timeout_seconds=seconds, raise_on_error=True))
    except TimeoutException:
        raise TimeoutError(f"comparing the answer took more than {_SECONDS} s") from None
    except MemoryError:
        raise
    except Exception:  # SymPy raises all kinds over text that is not mathematics
        return False
