"""One request: its decoder, put together from the settings, and the caches that it holds while it runs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from typing import NamedTuple

from core.backends.base import MAX_WIDTH, Feed, Logits, Sequence
from core.backends.blocks import BLOCK, Key, prefix_keys
from core.decoding.answer import Answer
from core.decoding.plain import decode_plainly
from core.decoding.speculative import decode_speculatively
from core.decoding.work import Policy, StepOutput, Work
from core.drafters import DRAFTERS
from core.drafters.draft_model import DraftModel
from core.drafters.drafter import Drafter
from core.drafters.fixed import FixedChain
from core.drafters.forced import Forced
from core.drafters.growth import GrowingTree
from core.errors import Setting, UserError
from core.models.costs import Costs
from core.models.pair import Pair

_arrivals = count()


class Timing(NamedTuple):
    clock: float  # the batch's, at the step's end
    target_seconds: float
    draft_seconds: float
    cpu_seconds: float


class Request:
    cache: Sequence  # these two are there once it has opened
    work: Work[None]

    def __init__(
        self, pair: Pair, answer: Answer, drafter: str, on_step: Callable[[StepOutput, Timing], None] | None = None
    ) -> None:
        """`on_step` is called while the clock stands still, on whichever thread ran the step."""
        self.pair, self.answer, self.on_step, self.arrival = pair, answer, on_step, next(_arrivals)
        asked = [kind for kind in DRAFTERS if drafter in ("auto", kind.name)]
        self._kinds = [kind for kind in asked if kind.serves(pair, answer)]
        if asked and not self._kinds:
            raise UserError(asked[0].unserved, " Or use ", Setting("drafter", "auto"), ".")
        if self._kinds and answer.grammar and Forced not in self._kinds:  # whoever drafts, forced tokens are free
            self._kinds.insert(0, Forced)
        # Pausing would spoil a timing. And rejection sampling's text depends on the drafters' state, which it loses.
        self.is_preemptible = on_step is None and (answer.settings.same_text or not self._kinds)
        # Only the prompt is cached: an answer is computed token by token, which rounds differently.
        # Its last two tokens are always prefilled, one for its logits, and one so that it isn't alone.
        self._keys = prefix_keys(answer.owner, answer.token_ids[:-2])
        self.reuse_limit = 0 if answer.prompt_logprobs else answer.prompt_length  # the cache holds no logits
        self.feed: Feed | None = None  # what its decoder is waiting for
        self._fed_at = 0  # the length of that feed's sequence before it
        self.draft: DraftModel | None = None
        self.passes = 0  # of the target, that gave tokens
        self.drafted = self.accepted = 0  # guesses that were verified, and those kept
        self.has_begun = self.is_decoding = self.is_cancelled = self.is_closed = False
        self.error: BaseException | None = None
        self._output: StepOutput | None = None  # of the step under way
        self._drafters: list[Drafter] = []
        self._policy: Policy | None = None
        self._held = ExitStack()

    @property
    def is_over(self) -> bool:
        return bool(self.answer.finish_reason or self.is_cancelled or self.error)

    @property
    def is_drafting(self) -> bool:
        return self.feed is not None and self.feed.sequence is not self.cache

    @property
    def reusable(self) -> int:
        """How many of its prompt's tokens the prefix cache could spare it now."""
        found = len(self.pair.target.pool.match(self._keys)) * BLOCK
        return len(self._keys_up_to(min(found, self.reuse_limit))) * BLOCK

    @property
    def is_cached(self) -> bool:
        """Whether its prefill would add nothing to the prefix cache."""
        return self.reusable == len(self._keys_up_to(self.answer.prompt_length)) * BLOCK

    def gains_by_waiting_for(self, other: "Request") -> bool:
        """Whether the next block that this one would have to prefill is one that the other is about to."""
        place = len(self.pair.target.pool.match(self._keys))
        ours, theirs = (each._keys_up_to(each.answer.prompt_length)[place : place + 1] for each in (self, other))
        return bool(ours) and ours == theirs and other.cache.length <= place * BLOCK

    def open(self) -> None:
        """Open its caches, or none of them if one has no room."""
        pair, answer = self.pair, self.answer
        # A preempted request comes back with room for its answer to double, so that it is seldom recomputed.
        tokens = len(answer.token_ids) + len(answer.output_ids)
        reserved = tokens if self.is_preemptible and tokens < answer.capacity else None
        with ExitStack() as held:
            self.cache = held.enter_context(closing(pair.target.open(answer.capacity, answer.settings.exact, reserved)))
            self._drafters = [held.enter_context(closing(kind(pair, answer))) for kind in self._kinds]
            self.draft = next((each for each in self._drafters if isinstance(each, DraftModel)), None)
            if self.draft:
                self.draft.cache.reserve(min(reserved or 2**32, self.draft.cache.capacity + MAX_WIDTH))
            self._policy = policy = self._choose_policy() if self._drafters else None
            work = decode_speculatively(answer, self.cache, policy) if policy else decode_plainly(answer, self.cache)
            self.work, self._held = held.enter_context(closing(work)), held.pop_all()

    def begin(self) -> None:
        """Take what the prefix cache has. As late as can be, since others may be prefilling the same start."""
        reused = self.cache.reuse(self._keys_up_to(self.reusable))
        if not self.passes:
            self.answer.cached_tokens = reused
        for drafter in self._drafters:
            drafter.begin()
        self.has_begun = True

    def advance(self, logits: Logits | None) -> None:
        """Run its decoder until it needs a model again, or its step has ended."""
        if not self.has_begun:
            self.begin()
        self.feed = None
        if isinstance(item := self.work.send(logits), StepOutput):
            self._output = item
        else:
            self.feed, self._fed_at = item, item.sequence.length

    def undo_feed(self) -> None:
        """A pass that failed, or met Ctrl-C, may have left slots that it never wrote."""
        if self.feed:
            self.feed.sequence.roll_back(self._fed_at)

    def share_passes_with(self, others: int) -> None:
        if isinstance(self._policy, GrowingTree) and self.answer.settings.same_text:
            self._policy.reprice(self.pair.costs.shared_by(1 + others))

    def end_step(self, timing: Timing) -> None:
        output, self._output = self._output, None
        if not output:
            return
        self.passes += bool(output.tokens)
        self.drafted, self.accepted = self.drafted + len(output.guesses), self.accepted + output.kept
        self.is_decoding |= bool(output.tokens)
        if output.kind == "prefill":
            self.pair.target.pool.cache(self.cache, self._keys_up_to(self.cache.length))
        if self.on_step:
            self.on_step(output, timing)

    def release(self) -> None:
        """Free its caches. The answer stays, and opening again resumes it."""
        self.undo_feed()
        self._held.close()
        self._drafters, self._policy, self.feed, self._output = [], None, None, None
        self.has_begun = self.is_decoding = False

    @contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """An error is kept for the request's own caller, who may not be the one running this step."""
        try:
            yield
        except Exception as error:
            self.error = error
        except BaseException:
            self.error = RuntimeError("This answer was interrupted. Ask for it again.")
            raise

    def _keys_up_to(self, tokens: int) -> list[Key]:
        """In the units at which a prefill can be resumed, and still round as a fresh one."""
        unit = max(1, self.pair.target.prefill_unit // BLOCK)
        return self._keys[: min(tokens // BLOCK, len(self._keys)) // unit * unit]

    def _choose_policy(self) -> Policy:
        pair, settings = self.pair, self.answer.settings
        others = [each for each in self._drafters if each is not self.draft]
        if settings.k != "auto":
            return FixedChain(self.answer, self.draft, others, settings.k)
        models = [pair.target, *([self.draft.cache.model] if self.draft else [])]
        branches = settings.shape != "chain" and settings.same_text and all(model.can_branch for model in models)
        # Under rejection sampling, timings would keep a seed from repeating.
        costs = pair.costs if settings.same_text else Costs()
        return GrowingTree(self.answer, self.draft, others, costs, branches)
