"""The body of a request for a chat's answer, or for a completion."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, StrictInt, ValidationError
from pydantic_core import from_json

from core.decoding.settings import SEEDS
from core.engine.generate import Stream, stream
from core.models.pair import Pair
from demo.api.errors import ApiError
from demo.api.fields import SETTINGS, UNTIL_THE_CONTEXT_IS_FULL, checked, settings_of

# We lack these, so only the values that change nothing are taken. Clients send those unasked.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "suffix": ("",),
    "min_tokens": (0,),
}
NEUTRAL_IN_A_COMPLETION: dict[str, tuple[Any, ...]] = NEUTRAL | {"tools": ([],), "tool_choice": ("none", "auto")}
# No value of these changes the answer. One model is served, whatever name a tool has built in.
IGNORED = {"model", "metadata", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options"}
# Requests share a prefix cache only if they agree in all that tells callers apart. `cache_salt` is vLLM's.
OWNER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
OWNER_HEADERS = ("openai-organization", "openai-project")
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
KNOWN = {"n", "stream", "stream_options", "logprobs"}.union(SETTINGS, NEUTRAL, IGNORED, OWNER_FIELDS, TOOL_FIELDS)
SOME = Field(min_length=1, fail_fast=True)  # an error for each item of a long list would take 500 times its memory


def _one_or_several(prompt: Any) -> Any:
    return prompt if type(prompt) is list and not (prompt and type(prompt[0]) is int) else [prompt]


class Body(BaseModel):
    """The defaults are OpenAI's. `core` checks the messages, the tools and the settings."""

    messages: Annotated[list[InstanceOf[dict[str, Any]]], Field(fail_fast=True)] = []
    prompt: Annotated[list[str | Annotated[list[StrictInt], SOME]], SOME, BeforeValidator(_one_or_several)] = []
    n: Annotated[int, Field(ge=1)] = 1  # choices for each prompt
    max_tokens: Any = None
    logprobs: int | None = None  # in a chat, true or false
    top_logprobs: int = 0
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    echo: bool = False
    stream: bool = False
    stream_options: Annotated[dict[str, Any], Field(strict=True)] = {}
    options: dict[str, Any] = {}  # the keywords for `stream`, which `parse` sets

    @classmethod
    def parse(cls, content: bytes, headers: Mapping[str, str], is_chat: bool) -> Self:
        given = _given_fields(content, is_chat)
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            mistake = error.errors(include_input=False)[0]
            name = str(mistake["loc"][0])
            raise ApiError(400, f"{name}: {mistake['msg']}.", name, "invalid_type") from None
        caller = [*(given.get(name, "") for name in OWNER_FIELDS), *map(headers.get, OWNER_HEADERS)]
        owner = hashlib.sha256(repr(caller).encode()).hexdigest()  # a hash keeps a long name out of memory
        options: dict[str, Any] = {"temperature": 1.0, "owner": owner}
        if is_chat:
            if body.top_logprobs and not body.logprobs:
                raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
            options["logprobs"] = checked("top_logprobs", body.top_logprobs, "logprobs") if body.logprobs else None
            options |= {name: getattr(body, name) for name in TOOL_FIELDS}
        else:
            top = checked("logprobs", body.logprobs, "logprobs")
            options |= {"raw": True, "logprobs": top, "prompt_logprobs": top if body.echo else None}
            if body.max_tokens == 0:  # a text is scored by the pass that gives the first token, which is then dropped
                given["max_tokens"] = 1
        body.options = options | {"max_new_tokens": UNTIL_THE_CONTEXT_IS_FULL if is_chat else 16} | settings_of(given)
        return body

    def streams(self, pair: Pair) -> list[Stream]:
        """One for each choice. This only tokenizes: nothing more is computed until they are read."""
        prompts: list[Any] = self.prompt or [self.messages]
        first = (options := dict(self.options)).pop("seed", None)
        seeds = [None if first is None else (first + number) % SEEDS for number in range(self.n)]
        return [stream(pair, prompt, seed=seed, **options) for prompt in prompts for seed in seeds]


def _given_fields(content: bytes, is_chat: bool) -> dict[str, Any]:
    """Those that aren't null. One that we can't honour is refused."""
    try:
        fields = from_json(content, allow_inf_nan=False)  # it also refuses half a character, and deep nesting
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    given = {name: value for name, value in fields.items() if value is not None}
    own, neutral = (("messages", "top_logprobs"), NEUTRAL) if is_chat else (("prompt", "echo"), NEUTRAL_IN_A_COMPLETION)
    for name, value in given.items():
        if (name not in KNOWN and name not in own) or value not in neutral.get(name, [value]):
            message = f"{name:.80} is not supported{' with this value' * (name in neutral)}. Leave it out."
            raise ApiError(400, message, name[:80], "unsupported_parameter")
    if own[0] not in given:
        raise ApiError(400, f"{own[0]} is required.", own[0], "missing_required_parameter")
    return given
