"""Twenty model-written extractions, each under its schema: plain against speculative, with every answer validated.

    python -m scripts.extraction                                  # the target on OpenVINO
    python -m scripts.extraction --decoders fused,plain-fused     # as `api` and `run` decode

The decoders and their options are those of `scripts.against`. The schemas come from pydantic, as most clients' do.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from core.prompts import read_prompts
from scripts import against

PROMPTS = (
    Path(__file__).parent / "extraction-prompts.jsonl"
)  # the two groups alternate, so that any --limit is balanced


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Event(Strict):
    title: str
    category: Literal["music", "sport", "talk", "workshop", "market", "other"]
    date: str
    start_time: str
    venue: str
    city: str
    price: float
    booking_required: bool


class Customer(Strict):
    name: str
    email: str | None


class Item(Strict):
    product: str
    quantity: int
    unit_price: float


class Delivery(Strict):
    city: str
    country: str
    express: bool


class Order(Strict):
    customer: Customer
    items: list[Item]
    delivery: Delivery


SCHEMAS = {"flat": Event, "nested": Order}


def is_valid(model, text):
    try:
        return bool(model.model_validate_json(text))
    except ValidationError:
        return False


def main():
    parser = against.options(__doc__, "default,plain", tokens=320)
    parser.add_argument("--show", action="store_true", help="print the first decoder's answers")
    given, done = parser.parse_args(), []
    with ExitStack() as stack:
        decoders = against.start(stack, given)
        for prompt in read_prompts(PROMPTS)[: given.limit]:
            schema = SCHEMAS[prompt.group].model_json_schema()
            request = {"prompt": prompt.text, "schema": schema, "max_new_tokens": given.max_new_tokens}
            done.append((prompt.group, row := against.answer(decoders, request)))
            if given.show:
                print(next(iter(row.values()))["text"])
    for name in dict.fromkeys(group for group, _ in done):
        against.report(name, [row for group, row in done if group == name])
    against.report("overall", [row for _, row in done])
    valid = {name: sum(is_valid(SCHEMAS[group], row[name]["text"]) for group, row in done) for name in decoders}
    print("\nValid answers:", ", ".join(f"{name} {count} of {len(done)}" for name, count in valid.items()))


if __name__ == "__main__":
    main()
