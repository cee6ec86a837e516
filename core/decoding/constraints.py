"""What is forbidden or favoured before sampling: by the model's generation_config.json, the caller, and a grammar.

Each is a function of the text alone, so a rejected guess leaves no trace. The config's sampling and beam settings are
left out: those are the caller's to choose, and greedy is the default.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from core.backends.base import Logits
from core.decoding.grammar import Grammar
from core.decoding.settings import DecodingSettings
from core.errors import Setting, UserError
from core.models.pair import Pair

# For each option: transformers' processor, and its arguments, from the option's value and the answer's Constraints.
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
    def __init__(self, pair: Pair, settings: DecodingSettings, grammar: Grammar | None, start: int, end: int) -> None:
        """The answer begins at position `start` of the text, and ends by `end`."""
        self.eos, self.start, self.end = sorted(pair.stop_tokens), start, end
        self._settings, self._grammar, config = settings, grammar, pair.generation_config
        self._processors = [self._processor(name, config[name]) for name in PROCESSORS if config.get(name)]
        if settings.logit_bias and max(settings.logit_bias) >= (size := pair.target.vocabulary):
            raise UserError("Each token id in ", Setting("logit_bias"), f" must be from 0 to {size - 1:,}.")

    def apply(self, logits: Logits, text: list[int]) -> Logits:
        """For the target. Its config binds it alone: a guess that breaks that is rejected like any other."""
        if self._processors:
            import torch

            tokens, scores = torch.tensor([text]), torch.tensor(logits[None])
            for processor in self._processors:
                scores = processor(tokens, scores)
            if (steered := self.steer(scores[0].numpy(), text)).max() > -np.inf:  # otherwise the grammar prevails
                return steered
        return self.steer(logits, text)

    def steer(self, logits: Logits, text: list[int]) -> Logits:
        """For both models: the caller's bias, OpenAI's penalties on the answer's own tokens, and the grammar."""
        settings = self._settings
        if settings.logit_bias or settings.frequency_penalty or settings.presence_penalty:
            logits = logits.copy()
            logits[list(settings.logit_bias)] += list(settings.logit_bias.values())
            seen, counts = np.unique(np.array(text[self.start :], np.intp), return_counts=True)
            logits[seen] -= settings.frequency_penalty * counts + settings.presence_penalty
        return np.where(self._grammar.allowed(text), logits, np.float32(-np.inf)) if self._grammar else logits

    def _processor(self, name: str, value: Any) -> Any:
        import transformers  # takes seconds, and few models have such options

        kind, arguments = PROCESSORS[name]
        try:
            return getattr(transformers, kind)(*arguments(value, self))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The model's generation_config.json has an unusable {name}: {error!s:.200} Mend or remove it."
            ) from error
