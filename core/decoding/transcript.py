"""An answer as text: what each token lets a reader see, and where a stop text ends it."""

from core.models.pair import EncodedPrompt
from core.models.tokenizer import Tokenizer


class Transcript:
    """Holds back whatever could be the start of a stop text, so that no part of one is ever shown.

    A special token is never shown either, but a stop text may spell it out, or pass over it.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: EncodedPrompt, stops: tuple[str, ...]) -> None:
        self.pieces: list[str] = []  # one for each token
        self.reached_stop = False
        self._tokenizer, self._stops = tokenizer, stops
        self._stream = tokenizer.stream(prompt.is_continued, after=prompt.tokens)
        self._held: list[tuple[str, str]] = []  # each character or special token, as it is shown and as it is spelled

    def add(self, token: int, last: bool) -> None:
        text = self._stream.add(token, last)
        if not self._stops:
            self.pieces.append(text)
            return
        held = self._held + [(character, character) for character in text]
        if special := self._tokenizer.special(token):
            held.append(("", special))
        rests = [(place, "".join(form)) for place in range(len(held)) for form in zip(*held[place:], strict=True)]
        found = [place for place, rest in rests if rest.startswith(self._stops)]
        doubtful = (place for place, rest in rests if not last and any(stop.startswith(rest) for stop in self._stops))
        self.reached_stop = bool(found)
        safe = found[0] if found else next(doubtful, len(held))
        self.pieces.append("".join(shown for shown, _ in held[:safe]))
        self._held = held[safe:]
