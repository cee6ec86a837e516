"""One step of a race, told in sentences for the inspector and the stepper.

A round's guesses form a tree, whose kept path comes first. So the target's verdict on the children of
guess `p` is token `p + 1`, and it gave none on the children of a guess that it didn't keep.
"""

from core.models.setup import Setup
from core.racing.steps import Step
from core.settings import Settings
from demo.view.wording import capital, count, drafter, listed, percent, quoted


def about_guess(step: Step, place: int, settings: Settings) -> str:
    guess = step.guesses[place]
    guessed = drafter(guess.source).narrate(quoted(guess.text), guess.match)
    if guess.parent >= step.kept:
        return f"{guessed} It followed a rejected guess, so it was discarded without being verified."
    kept, chosen = place < step.kept, step.tokens[guess.parent + 1 :][:1]
    if not chosen:
        return f"{guessed} The answer had ended before it."
    if settings.same_text:
        chose = "is the target's first choice too" if settings.temperature == 0 else "is what the target drew too"
        if kept:
            return f"{guessed} It {chose}, so it was kept."
        instead = quoted(chosen[0].text) if chosen[0].text else "another"
        verb = "preferred" if settings.temperature == 0 else "drew, with the same random numbers,"
        return f"{guessed} The target {verb} {instead}, so it was rejected."
    p = guess.target.probability if guess.target else 0.0
    q = guess.draft.probability if guess.draft else 1.0
    if p >= q and kept:
        return f"{guessed} The target finds it at least as likely (p ≥ q), so it was kept."
    result = "came up, so it was kept" if kept else "failed, so it was rejected"
    return f"{guessed} Its chance of being kept was p/q = {percent(min(1, p / q) if q else 1)}. That {result}."


def about_token(step: Step, place: int, settings: Settings) -> str:
    if place < step.kept:
        return about_guess(step, place, settings)
    token = step.tokens[place]
    rejected = [quoted(guess.text) for guess in step.guesses if guess.parent == place - 1]
    if token.origin == "correction" and rejected:
        how = "its own choice" if settings.same_text else "a draw from what the draft underrated, max(0, p − q)"
        which = f"the guess{'es' * (len(rejected) > 1)} {listed(rejected)}"
        return f"The target rejected {which} and put in {how}, from the same pass."
    if token.origin == "bonus":
        return "A whole branch of guesses was kept, and the same forward pass also predicted the token after it."
    if step.kind == "prefill":
        return "The first token comes from the prefill, the target's forward pass over the prompt."
    return "The target generated this token by itself, in a forward pass of its own."


def walk(step: Step, setup: Setup) -> list[str]:
    """A round in four stages: propose, verify, keep, roll back."""
    guessed = len(step.guesses)
    if not guessed:
        return [
            "No guess was worth making, so this round is a plain one.",
            "The target runs one forward pass on the last token.",
            "It adds one token of its own.",
            "Nothing needs rolling back.",
        ]
    by = listed([drafter(source).label for source in dict.fromkeys(guess.source for guess in step.guesses)])
    branches = step.branches
    shape = f", as a tree with {branches} branches" if branches > 1 else ""
    apart = " Each guess attends only to its own branch." if branches > 1 else ""
    ending = "The answer ends here."
    for own in step.tokens[step.kept :]:
        ending = f"The target adds {quoted(own.text) if own.text else 'a token with no text'} as a {own.origin}."
    return [
        f"{capital(by)} proposed {count(guessed, 'token')}{shape}.",
        f"One forward pass of the target takes the last token and {count(guessed, 'guess')}, and predicts the token "
        f"after each.{apart}",
        f"{step.kept} of {guessed} kept. {ending}",
        _rollback(guessed - step.kept, branches, setup),
    ]


def _rollback(dropped: int, branches: int, setup: Setup) -> str:
    if not dropped:
        return "Every guess was kept, so nothing needs rolling back."
    drop = f"The KV caches drop {count(dropped, 'guess')}"
    if setup.target.kernels == "stateful":
        return f"{drop}. On this device's stateful path the model holds its own cache, and is told what to drop."
    if branches > 1:
        return f"{drop}. The kept branch stays, and the other branches' slots are reused."
    return f"{drop} by lowering their length. Nothing is copied."
