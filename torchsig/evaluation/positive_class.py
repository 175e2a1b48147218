"""Selection of the positive class of a binary problem."""

import re
from collections import Counter
from collections.abc import Sequence

NEGATIVE_WORD_PATTERN = re.compile(
    r"benigno?|good|normale?|ok|pass|healthy|control|free|intact|clean|absent|background|neg(ative?)?|nv|ne?a?evus"
    r"|0|false|none|no[nt]?|gut|gesund|sain|sano|(non|un)(infected|affected|damaged|cracked|defect(ive)?|tumou?r|cancer)"
)
NEGATION_WORDS = ("no", "non", "not")


def select_positive_class(classes: Sequence[str], labels: Sequence[str]) -> str:
    """Select the positive class among two ``classes``.

    A class with a negative name, such as ``benign`` or ``good``, is the negative class. If both or neither are
    negative, the positive class is the less frequent in ``labels``, and for equal frequencies the last in ``classes``.
    """
    label_counts = Counter(labels)
    return min(reversed(classes), key=lambda name: (_is_negative_name(name), label_counts[name]))


def _is_negative_name(class_name: str) -> bool:
    """Return True for names such as ``ok_front`` and ``no tumor``, and False for a double negation like ``not ok``."""
    words = re.split(r"[\W_]+", class_name.casefold())
    negative_words = [word for word in words if NEGATIVE_WORD_PATTERN.fullmatch(word)]
    if not negative_words:
        return False
    return len(negative_words) == 1 or negative_words[0] not in NEGATION_WORDS
