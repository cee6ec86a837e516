"""Which tokens a grammar allows next, by llguidance.

Only kept tokens advance its matcher. A guess is tried on a copy, so a rejected one leaves nothing to undo.
"""

import re
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from core.decoding.schema import unenforceable
from core.errors import Setting, UserError
from core.models.pair import EncodedPrompt, Pair
from core.models.tokenizer import Tokenizer

CLOSING_TAG = re.compile(r"[<\[]/(?:think|thinking|thought|reasoning)[>\]]", re.IGNORECASE)
SPECIAL = b"\xff"  # how llguidance marks a token that is no text


class Grammar:
    def __init__(self, pair: Pair, prompt: EncodedPrompt, lark: str, think: bool, setting: str) -> None:
        """`lark` has a rule called `start`. An error names `setting` as its source."""
        if not pair.stop_tokens:
            raise UserError(Setting(setting), " needs a model with an end-of-text token, and this one has none.")
        opening, self.thought_end = _thought(pair.tokenizer, prompt) if think else ("", "")
        if self.thought_end:
            lark = re.sub(r"^start:", "after_thought:", lark, count=1, flags=re.MULTILINE)
            lark += f'\nstart: whole_thought /\\n\\n?/? after_thought\nwhole_thought[lazy]: "{opening}" /(?s:.*)/ '
            lark += f'"{self.thought_end}"'
        self._vocabulary = _vocabulary(pair.tokenizer, pair.target.vocabulary, pair.stop_tokens)
        self._matcher, self._setting = LLMatcher(self._vocabulary.compiled, lark, log_level=0), setting
        self._length = len(prompt.tokens)  # of the text that the matcher has reached
        self._states: dict[tuple[int, ...], tuple[LLMatcher, NDArray[np.bool_]]] = {}  # by the guesses after that text
        self.allowed(prompt.tokens)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._length, self._states = self._length + 1, {}

    def allowed(self, text: list[int]) -> NDArray[np.bool_]:
        """For each token, whether it may follow. The text is the answer so far, a start of it, or it and guesses."""
        if len(text) >= self._length:
            return self._after(tuple(text[self._length :]))[1]
        earlier = self._matcher.deep_copy()
        earlier.rollback(self._length - len(text))
        return _mask(earlier)

    def forced_start(self, guessed: list[int]) -> int | None:
        """The usual first token of the text that must come next. A longer token may begin with that text too."""
        forced = self._after(tuple(guessed))[0].deep_copy().compute_ff_bytes()
        return next(iter(self._vocabulary.compiled.tokenize_bytes(forced)), None) if forced else None

    def _after(self, guessed: tuple[int, ...]) -> tuple[LLMatcher, NDArray[np.bool_]]:
        if guessed not in self._states:
            matcher = self._matcher
            if guessed:
                matcher = self._after(guessed[:-1])[0].deep_copy()
                matcher.consume_token(guessed[-1])
            mask = _mask(matcher)
            if self._matcher.is_error():  # in a copy, an error only ends that branch
                raise unenforceable(self._setting, self._matcher.get_error())
            self._states[guessed] = matcher, mask
        return self._states[guessed]


class Vocabulary:
    """A tokenizer as llguidance takes it. Each token stands for the very bytes that it adds to an answer's text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_tokens: frozenset[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(stop_tokens)
        spelled = (b"" if token in stop_tokens else tokenizer.bytes_of(token) for token in range(size))
        self.tokens = [piece or SPECIAL + b"<[%d]>" % token for token, piece in enumerate(spelled)]
        self.compiled = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(stop_tokens))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this. A tokenizer may put a word mark before a text, or normalize it."""
        for before in ("", "\n"):
            tokens = self._tokenizer.encode_part(before + text.decode())
            for rest in (tokens, tokens[1:], tokens[2:]):
                if max(rest, default=0) < len(self.tokens) and b"".join(self.tokens[each] for each in rest) == text:
                    return rest
        return self.compiled.greedy_tokenize(text.decode())


_vocabulary = lru_cache(maxsize=4)(Vocabulary)


def _mask(matcher: LLMatcher) -> NDArray[np.bool_]:
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8).astype(bool)


def _thought(tokenizer: Tokenizer, prompt: EncodedPrompt) -> tuple[str, str]:
    """The tag that has yet to open the answer's thought, and the one that closes it. None if there is no thought."""
    found = CLOSING_TAG.search(str(tokenizer.pretrained.chat_template))
    if not found:
        return "", ""
    closing, opening, text = found[0], found[0].replace("/", ""), tokenizer.decode(prompt.tokens).rstrip()
    if text.endswith(opening) or (prompt.is_continued and text.rfind(opening) > text.rfind(closing)):
        return "", closing
    return ("", "") if prompt.is_continued or text.endswith(closing) else (opening, closing)
