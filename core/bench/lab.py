"""The lab's experiments, by name."""

from importlib import import_module

from core.bench.paper import OWN_LENGTHS
from core.bench.study import Result, Study
from core.errors import Setting, UserError
from core.racing.noise import FEWEST_PROMPTS

EXPERIMENTS = {
    "stack": "what does each optimization add?",
    "sweep": "which K and drafter should I use?",
    "drafts": "which draft should I use?",
    "paper": "how does the paper's setup do here?",
    "batch": "does it still pay with many requests?",
}


def check_experiment(name: str) -> str:
    if name not in EXPERIMENTS:
        raise UserError(f"No experiment is called {name[:40]!r}. Choose {', '.join(EXPERIMENTS)}.")
    return name


def answer_lengths(name: str, max_new_tokens: int) -> str:
    """How long an experiment lets its answers grow, in words."""
    return f"up to {OWN_LENGTHS}" if name == "paper" else f"up to {max_new_tokens} tokens"


def run_experiment(name: str, study: Study) -> Result:
    if study.settings.max_new_tokens < 2:
        raise UserError("The tokens after the first are timed. Set ", Setting("max_new_tokens"), " to 2 or more.")
    experiment = import_module(f"core.bench.{check_experiment(name)}")
    if len(study.prompts) < FEWEST_PROMPTS:
        study.notes.append(f"With fewer than {FEWEST_PROMPTS} prompts, the result speaks for those prompts only.")
    study.unfold_follow_ups()
    result: Result = experiment.run(study)
    return result
