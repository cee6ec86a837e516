"""The check at load: are this model's logits right on this device, and do they depend on how it is fed?"""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from core.backends.base import MAX_K, MAX_WIDTH, PREFILL_CHUNK, Feed, LanguageModel, Logits, Sequence, UnsupportedError

WIDTHS = (*range(2, MAX_K + 2), MAX_WIDTH // 2, MAX_WIDTH)  # each at most twice the one before
SAMPLE = (
    "A small model guesses the next few words, and a large model checks them all at once. When the guesses "
    "are right, several words appear for the price of one. When a guess is wrong, the large model supplies "
    "the right word and the rest are thrown away. Either way, the reader gets the same text as before."
)
PROMPT_TOKENS = 30  # so that the passes cross a block boundary
FEW = 4
MAX_DIVERGENCE = 0.25  # rounding stays far below this, and a corrupt cache goes far above


def divergence(reference: Logits, other: Logits) -> NDArray[np.float64]:
    """KL divergence of `other` from `reference`, row by row."""
    log_p, log_q = log_softmax(reference), log_softmax(other)
    return np.asarray((np.exp(log_p) * (log_p - log_q)).sum(axis=-1))


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def widest_exact_pass(model: LanguageModel, sample: list[int]) -> int:
    """The widest pass in which every row's logits equal those of single tokens, bit for bit.

    Raises UnsupportedError if logits are wrong after a rollback. Warms the model as a side effect.
    """
    tokens = _repeated(sample, min(PROMPT_TOKENS + WIDTHS[-1], model.max_context))
    start = min(PROMPT_TOKENS, len(tokens) // 2)
    with closing(model.open(len(tokens))) as sequence:
        joined = _after(sequence, 0, tokens[: start + FEW], is_prompt=True)[start:]
        _after(sequence, start, tokens[:FEW])  # rejected guesses, which must leave no trace
        singly = _singly(sequence, start, tokens[start : start + FEW])
        if not divergence(joined, singly).mean() < MAX_DIVERGENCE:
            raise UnsupportedError("its logits were wrong after a rollback")
        widest = 1
        for width in (width for width in WIDTHS if start + width <= len(tokens)):
            if width > len(singly):  # a pass that has proved exact stands in for single tokens
                more = _after(sequence, start + len(singly), tokens[start + len(singly) : start + width])
                singly = np.concatenate([singly, more])
            if not np.array_equal(_after(sequence, start, tokens[start : start + width]), singly[:width]):
                break
            widest = width
        return widest


def branches_hold(model: LanguageModel, sample: list[int], exact: bool) -> bool:
    """Whether a branch of a tree, and the text that goes on from it, get a chain's logits."""
    tokens = _repeated(sample, PROMPT_TOKENS + FEW + 1)
    start, (a, b, c, d, after) = PROMPT_TOKENS, tokens[PROMPT_TOKENS:]
    with closing(model.open(len(tokens))) as sequence:
        _after(sequence, 0, tokens[:start], is_prompt=True)
        chain = _singly(sequence, start, [a, b, c, d, after])
        sequence.roll_back(start)
        # The right text forks twice from wrong guesses, and ends in a second pass.
        parents = [start + offset for offset in (-1, 0, 0, 2, 2)]
        first = model.forward([Feed(sequence, [a, d, b, a, c], 5, parents=parents)])[0]
        second = model.forward([Feed(sequence, [d], parents=[start + 4])])[0]
        sequence.keep(start + 5)
        tree = np.concatenate([first[[0, 2, 4]], second, _after(sequence, start + FEW, [after])])
    return np.array_equal(chain, tree) if exact else bool(divergence(chain, tree).max() < MAX_DIVERGENCE)


def prefill_resumes_anywhere(model: LanguageModel, sample: list[int]) -> bool:
    """Whether a prompt's logits are the same, bit for bit, wherever its prefill is cut."""
    tokens = _repeated(sample, min(PREFILL_CHUNK, model.max_context))
    with closing(model.open(len(tokens))) as sequence:
        whole = model.forward([Feed(sequence, tokens, 2, is_prompt=True)])[0]
        for cut in (len(tokens) // 3, len(tokens) - 9, len(tokens) - 2):
            sequence.roll_back(cut)
            if not np.array_equal(model.forward([Feed(sequence, tokens[cut:], 2, is_prompt=True)])[0], whole):
                return False
    return True


def _repeated(sample: list[int], length: int) -> list[int]:
    return (sample * length)[:length]


def _after(sequence: Sequence, length: int, new: list[int], is_prompt: bool = False) -> Logits:
    sequence.roll_back(length)
    return sequence.model.forward([Feed(sequence, new, len(new), is_prompt)])[0]


def _singly(sequence: Sequence, length: int, new: list[int]) -> Logits:
    return np.concatenate([_after(sequence, at, [token]) for at, token in enumerate(new, length)])
