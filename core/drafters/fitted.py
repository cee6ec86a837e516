"""The drafting constants that come from data. `python -m scripts.fit` fits them again, and prints this class."""

from dataclasses import dataclass


@dataclass
class Fitted:
    # By maximum likelihood of the target's tokens:
    match_weight: float = 0.45  # the odds on what followed a match of one token
    match_growth: float = 1.26  # they rise with this power of the match's length
    back_off: float = 0.5  # the share of a longer match's doubt that shorter ones make good
    prediction_growth: float = 1.3  # the odds on a prediction's next token rise with this power of the match
    prediction_distance: float = 0.7  # and fall with this power of its distance: tokens skipped, and tokens put in
    resuming: float = 0.08  # the odds that the answer goes back to a prediction, one token after leaving it
    draft_temperature: float = 0.91  # at which the draft's probabilities are its chances of being right
    agreement_bonus: float = 0.56  # added to the draft's logit for a token that another drafter is certain of
    first_choice: float = 0.77  # how often the draft's first choice is the target's
    # By the speed of the recorded answers, replayed against the costs in scripts/answers.py:
    expansion_yield: float = 1.19  # tokens gained by expanding a node, over those that its first child would add
    draft_share: float = 0.40  # the share of a draft's saving that the other drafters would not have made
    persistence: float = 0.85  # the share of a round's pace from free guesses that the next rounds keep up
    prediction_weight: float = 3.0  # the odds on a prediction's next token, after a match of one at the place expected
    steadiness: float = 0.85  # how much of a change of width's cost is charged to the round that makes it


FITTED = Fitted()
