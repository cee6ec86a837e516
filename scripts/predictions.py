"""What a prediction that is not in the prompt adds to decode speed: `python -m scripts.predictions`."""

from core import Settings, generate, load_pair
from core.bench.study import run_lanes
from core.racing import metrics
from core.racing.contenders import BASELINE, CHALLENGER, CONTENDERS
from core.racing.lane import Entrant

REWORDED = [
    ("Why is the sky blue?", "Explain why the sky is blue."),
    ("Write a Python function that reverses a string.", "How do I reverse a string in Python? Write a function."),
    ("Give me five tips for sleeping better.", "List five ways to sleep better."),
    ("What is the difference between TCP and UDP?", "How do TCP and UDP differ?"),
    ("Write an email asking my manager for Friday off.", "Draft an email to my manager to request Friday off."),
    ("How do I boil an egg?", "What are the steps to boil an egg?"),
    ("Write binary search in Python.", "Implement a binary search in Python."),
    ("What is 15% of 240? Show your steps.", "Calculate 15% of 240, step by step."),
]


def with_and_without(pair, predicted):
    """The lanes take turns, as in a race."""
    speculative, runs = Entrant(pair, Settings(), CONTENDERS[CHALLENGER]), []
    for prompt, prediction in predicted:
        entrants = {"without": speculative, "with": speculative.predicting(prediction)}
        plain = Entrant(pair, Settings(exact=False), CONTENDERS[BASELINE])
        runs.append(run_lanes(prompt, entrants | {"plain": plain}, lambda: None))
        assert runs[-1]["with"].token_ids == runs[-1]["without"].token_ids
    for other in ("without", "plain"):
        gains = [metrics.decode_speedup([(run[other], run["with"])]) for run in runs]
        overall = metrics.decode_speedup([(run[other], run["with"]) for run in runs])
        print(f"with a prediction / {other}: {overall:.3f}, from {min(gains):.2f} to {max(gains):.2f}")


def main():
    pair = load_pair()
    answers = [generate(pair, first).text for first, _ in REWORDED]
    for name, shift in (("another wording of the question", 0), ("another question", 1)):
        print(f"Predicting the answer to {name}:", flush=True)
        with_and_without(pair, [(REWORDED[place - shift][1], answer) for place, answer in enumerate(answers)])


if __name__ == "__main__":
    main()
