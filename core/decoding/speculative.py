"""Speculative decoding: guess several tokens cheaply, and check them all in one pass of the target."""

from core.backends.base import Sequence
from core.decoding.answer import Answer
from core.decoding.plain import first_token
from core.decoding.tree import children
from core.decoding.work import Policy, StepOutput, Work, verify


def decode_speculatively(answer: Answer, cache: Sequence, policy: Policy) -> Work[None]:
    yield from first_token(answer, cache)
    while not answer.finish_reason:
        start = len(answer.token_ids)

        # 1. Propose a tree of guesses; the paper's is a chain. Leave room for a token of the target's own.
        tree = yield from policy.propose(limit=answer.room - 1)

        # 2. Verify. One pass gives the target's view of what follows each node.
        logits = yield from verify(cache, tree, policy.width)

        # 3. Keep. Walk down from the root while the target's token is one of the guesses. The first that
        #    isn't stands too: as a correction, or as a bonus where the branch has run out.
        node = tree[0]
        while not answer.finish_reason:
            guesses = {guess.token: guess for guess in children(tree, node)}
            token = answer.choose(logits[node], *guesses.values())
            if token not in guesses:
                break
            node = guesses[token]

        # 4. Roll back. The cache keeps the path that was walked, less the newest token, which the next round feeds.
        cache.keep(slot=start - 1 + tree.index(node))
        cache.roll_back(len(answer.token_ids) - 1)
        policy.accept(node)
        yield StepOutput.of_round(answer.token_ids[start:], logits, node)
