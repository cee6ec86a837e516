"""What a model's generation_config.json forbids or favours, by transformers' own logits processors.

Its sampling and beam settings are left out: those are the caller's to choose, and greedy is the default.
"""

from collections.abc import Callable, Mapping
from typing import Any

from core.backends.base import Logits
from core.errors import UserError

# For each option: its processor, and that one's arguments, given the option's value and the answer's Constraints.
PROCESSORS: dict[str, tuple[str, Callable[[Any, Any], tuple[Any, ...]]]] = {
    "sequence_bias": ("SequenceBiasLogitsProcessor", lambda value, _: (value,)),
    "no_repeat_ngram_size": ("NoRepeatNGramLogitsProcessor", lambda value, _: (value,)),
    "bad_words_ids": ("NoBadWordsLogitsProcessor", lambda value, of: (value, of.eos)),
    "min_length": ("MinLengthLogitsProcessor", lambda value, of: (value, of.eos)),
    "min_new_tokens": ("MinNewTokensLengthLogitsProcessor", lambda value, of: (of.start, value, of.eos)),
    "forced_eos_token_id": ("ForcedEOSTokenLogitsProcessor", lambda value, of: (of.end, value)),
    "exponential_decay_length_penalty": ("ExponentialDecayLengthPenalty", lambda value, of: (value, of.eos, of.start)),
    "suppress_tokens": ("SuppressTokensLogitsProcessor", lambda value, _: (value,)),
    "begin_suppress_tokens": ("SuppressTokensAtBeginLogitsProcessor", lambda value, of: (value, of.start)),
}


class Constraints:
    """They bind the target alone. A guess that breaks one is rejected like any other."""

    def __init__(self, config: Mapping[str, Any], stop_tokens: frozenset[int], start: int, end: int) -> None:
        """The answer begins at position `start` of the text, and ends by `end`."""
        self.eos, self.start, self.end = sorted(stop_tokens), start, end
        self._processors = [self._processor(name, config[name]) for name in PROCESSORS if config.get(name)]

    def apply(self, logits: Logits, text: list[int]) -> Logits:
        if not self._processors:
            return logits
        import torch

        tokens, scores = torch.tensor([text]), torch.tensor(logits[None])
        for processor in self._processors:
            scores = processor(tokens, scores)
        constrained: Logits = scores[0].numpy()
        return constrained

    def _processor(self, name: str, value: Any) -> Any:
        import transformers  # takes seconds, and few models have such options

        kind, arguments = PROCESSORS[name]
        try:
            return getattr(transformers, kind)(*arguments(value, self))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The model's generation_config.json has an unusable {name}: {error!s:.200} Mend or remove it."
            ) from error
