"""Which draft to try for a target: a small sibling where its family has a public one, or else a general one."""

from typing import NamedTuple

from core.models.store.source import Source

GOOD_RATIO = 5  # a sibling nearer than this to the target's size costs more than its shared tokenizer gains
LEAST_RATIO = 1.4  # gpt2 is 1.5 times distilgpt2


class Family(NamedTuple):
    """Fine-tunes change a model's name, but keep its type and, nearly, the size of its vocabulary."""

    name: str
    model_type: str
    vocabulary: int
    draft: str
    draft_parameters: float


FAMILIES = (
    GENERAL := Family("SmolLM2", "llama", 49_152, "HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    Family("Llama 3", "llama", 128_256, "OpenVINO/Llama-3.1-8B-Instruct-FastDraft-150M-int8-ov", 150e6),
    Family("Qwen2", "qwen2", 151_936, "Qwen/Qwen2.5-0.5B-Instruct", 494e6),
    Family("Qwen3", "qwen3", 151_936, "Qwen/Qwen3-0.6B", 596e6),
    Family("Phi-3", "phi3", 32_064, "OpenVINO/Phi-3-mini-FastDraft-50M-int8-ov", 50e6),
    Family("Pythia", "gpt_neox", 50_304, "EleutherAI/pythia-160m", 162e6),
    Family("GPT-2", "gpt2", 50_257, "distilbert/distilgpt2", 82e6),
)


def suggest_draft(target: Source) -> tuple[str | None, str]:
    """The draft, or None where lookup is the better choice, and the reason as the end of a sentence."""
    kind, vocabulary = str(target.config.get("model_type")).removesuffix("_moe"), target.config.get("vocab_size") or 0
    chosen, why = GENERAL, "Draftrace knows no small public sibling of this target, and this one drafts for any model"
    for family in FAMILIES:
        if kind == family.model_type and abs(vocabulary - family.vocabulary) < 0.01 * family.vocabulary:
            if family.draft_parameters <= max(GENERAL.draft_parameters, target.parameters / GOOD_RATIO):
                chosen, why = family, f"it is a small model with the tokenizer of the {family.name} family"
            else:
                why = f"{family.draft} is too near the target's size, and this one drafts for any model"
    if target.parameters < LEAST_RATIO * chosen.draft_parameters:
        return None, "the target is about as small as the smallest drafts"
    return chosen.draft, why
