"""`--k auto`: grow each round's tree while that pays. It rests on four ideas.

*Path probability.* That a node and all its ancestors are kept, and so the tokens that it is expected to add. The best
tree of any size holds the nodes with the highest (as in EAGLE-2, Li et al., arXiv 2406.16858).

*Price.* Time is turned into tokens at the pace of the answer so far, since that is what the time would
otherwise have bought. The tree takes the width whose expected tokens exceed its price by most. So it is wide
where rows are cheap, and a chain or nothing where they are costly.

*Expansion.* A pass of the draft model expands a few nodes. It gives them children, and shows up the free guesses
under them that are wrong. Passes go on while the tokens that they add, and the rows that they spare, beat their price.
A node whose child the grammar forces needs no expanding, and only rides along on the way to one that does.

*Leaving the draft out.* It isn't run while even its best chain would save no time. One that is far behind the text
catches up only if the free drafters are slower than it would be, and the rest of the answer should repay that.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, count

from core.decoding.answer import Answer
from core.decoding.tree import Node, depth_first
from core.decoding.work import Work
from core.drafters.chances import SUREST, Chances
from core.drafters.draft_model import LONGEST_CATCH_UP, DraftModel
from core.drafters.drafter import Drafter
from core.drafters.fitted import FITTED
from core.models.costs import Costs

PACE_MEMORY = 0.9  # each round: the pace is that of about the last ten
USUAL_ANSWER = 70  # tokens: the mean of the recorded answers, roughly
LEAST_PATH_PROBABILITY = 0.06  # the children of a node under this would not repay a row, or the time to look them up
DRAFT_WINDOW = 1024  # the most of a prompt that the draft prefills


class GrowingTree:
    def __init__(
        self, answer: Answer, model: DraftModel | None, others: list[Drafter], costs: Costs, branches: bool
    ) -> None:
        """Without `branches`, a node keeps only its likeliest child."""
        self.width = 1
        self._answer, self._model, self._costs, self._branches = answer, model, costs, branches
        self._others, self._chances = others, Chances(answer, model, others)
        self._children: dict[Node, list[Node]] = {}
        self._root, self._start = Node(0), 0  # of this round, and the text's length when it began
        # A fading tally, whose ratio is the pace. It starts as four rounds at 1.5 times plain decoding's.
        self._tokens, self._time = 6.0, 4.0 * costs.verify(1, answer.prompt_length)

    def reprice(self, costs: Costs) -> None:
        """For the next round, when a batch has grown or shrunk."""
        self._time *= costs.verify(1, self._start) / self._costs.verify(1, self._start)
        self._costs = costs

    def propose(self, limit: int) -> Work[list[Node]]:
        costs, root = self._costs, Node(self._answer.token_ids[-1])
        self._root, self._children, self._start = root, {}, len(self._answer.token_ids)
        times = [costs.verify(width, self._start) for width in range(1, costs.widest + 1)]
        paths = self._likeliest(root, limit)
        free_pace = _best_pace(paths.values(), times)
        # The pace so far lags where copying begins, and after a lucky run it is more than any round can expect.
        surest_pace = _best_pace((SUREST**depth for depth in count()), times)
        pace = min(max(self._tokens / self._time, FITTED.persistence * free_pace), surest_pace)
        prices = [pace * time for time in times]

        model = self._model if limit and (yield from self._prepare_draft(limit, free_pace)) else None
        while model:
            nodes, gain = self._worth_expanding(model, paths, limit, _row_price(paths, prices))
            if gain <= pace * costs.draft_pass(self._start):
                break
            self._time += costs.draft_pass(self._start)
            for node, logits in zip(nodes, (yield from model.forward(nodes, costs.draft_width)), strict=True):
                if not self._has_forced_child(node):
                    self._children[node] = self._chances.with_draft(node, self._children_of(node), logits)
            paths = self._likeliest(root, limit)

        self._choose_width(paths, prices, pace)
        return depth_first(list(paths)[: self.width])

    def accept(self, last: Node) -> None:
        tokens = self._answer.token_ids[self._start :]
        self._chances.accept(dict(zip([self._root, *last.path], tokens, strict=False)))
        self._tokens = PACE_MEMORY * (self._tokens + len(tokens))
        self._time = PACE_MEMORY * (self._time + self._costs.verify(self.width, self._start))
        for drafter in filter(None, [self._model, *self._others]):
            drafter.accept(last)

    def _likeliest(self, root: Node, limit: int) -> dict[Node, float]:
        """As many nodes as a round can hold, with their path probabilities, highest first."""
        paths: dict[Node, float] = {}
        order = count()  # settles ties
        frontier = [(-1.0, next(order), root)]
        while frontier and len(paths) < self._costs.widest:
            negated, _, node = heapq.heappop(frontier)
            paths[node] = -negated
            if paths[node] > LEAST_PATH_PROBABILITY and self._may_go_on(node, limit):
                for child in self._children_of(node):
                    heapq.heappush(frontier, (negated * (child.chance or 0), next(order), child))
        return paths

    def _may_go_on(self, node: Node, limit: int) -> bool:
        return len(node.path) < min(limit, self._costs.widest - 1) and node.token not in self._answer.stop_tokens

    def _children_of(self, node: Node) -> list[Node]:
        if node not in self._children:
            self._children[node] = self._chances.free_guesses(node)
        return self._children[node][: None if self._branches else 1]

    def _has_forced_child(self, node: Node) -> bool:
        return any(child.chance == 1 for child in self._children_of(node))

    def _worth_expanding(
        self, model: DraftModel, paths: dict[Node, float], limit: int, row_price: float
    ) -> tuple[list[Node], float]:
        """The nodes for the draft's next pass, and the tokens that expanding them is expected to add."""
        nodes, riding, gain, room = list[Node](), list[Node](), 0.0, self._costs.draft_width
        if not model.has_cached(next(iter(paths))):
            room = max(1, room + 1 - model.lag)
        rows_under = Counter(
            guess.parent for node, probability in paths.items() if probability > row_price for guess in node.path
        )
        for node, probability in paths.items():
            if (
                len(nodes) == room
                or model.has_cached(node)
                or not (self._may_go_on(node, limit) and model.has_room_for(node))
            ):
                continue
            # A pass can also follow a node on into its free guesses, and so go several levels deep.
            if node.parent is None or model.has_cached(node.parent) or node.parent in [*nodes, *riding]:
                if self._has_forced_child(node):
                    riding.append(node)
                    continue
                nodes.append(node)
                missed = SUREST - sum(child.chance or 0 for child in self._children_of(node)[:1])
                gain += max(0.0, FITTED.expansion_yield * probability * missed * self._chances.first_choice - row_price)
                gain += missed * rows_under[node] * row_price
        ancestors = {guess.parent for node in nodes for guess in node.path}
        return depth_first([node for node in riding if node in ancestors] + nodes), gain

    def _choose_width(self, paths: dict[Node, float], prices: list[float], pace: float) -> None:
        gains = list(accumulate(paths.values()))
        change = pace * FITTED.steadiness * self._costs.change

        def profit(width: int) -> float:
            return gains[min(width, len(gains)) - 1] - prices[width - 1] - change * (width != self.width)

        # Rejection sampling must submit all that was drawn, or q would no longer be true.
        least = max((place for place, node in enumerate(paths, 1) if node.drawn_from), default=1)
        self.width = max(range(least, len(prices) + 1), key=profit)

    def _prepare_draft(self, limit: int, free_pace: float) -> Work[bool]:
        model, saving = self._model, self._costs.saving(self._chances.first_choice, self._start)
        if not (model and saving):
            return False
        if model.lag > LONGEST_CATCH_UP:
            if free_pace * (self._costs.verify(1, self._start) - saving) > 1:  # it would be no faster than they are
                return False
            # Nobody knows how long the answer will be, but one that has gone on tends to go on.
            remaining = min(limit, USUAL_ANSWER + len(self._answer.output_ids))
            if self._costs.draft_prefill * min(model.lag, DRAFT_WINDOW) >= remaining * saving * FITTED.draft_share:
                return False
            if model.lag > DRAFT_WINDOW:
                model.look_back(DRAFT_WINDOW)
        yield from model.catch_up()
        return True


def _best_pace(probabilities: Iterable[float], times: list[float]) -> float:
    """The most tokens for the time that a round of any width could expect of nodes with these path probabilities."""
    return max(tokens / time for tokens, time in zip(accumulate(probabilities), times, strict=False))


def _row_price(paths: dict[Node, float], prices: list[float]) -> float:
    """The path probability that a new node must beat: it either displaces the tree's weakest, or widens the pass."""
    ranked = list(paths.values())
    profits = [gain - price for gain, price in zip(accumulate(ranked), prices, strict=False)]
    last = profits.index(max(profits))
    widening = [(price - prices[last]) / rows for rows, price in enumerate(prices[last + 1 :], 1)]
    return min([*widening, ranked[last]] if last else widening)  # the root is never displaced
