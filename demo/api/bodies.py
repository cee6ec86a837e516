"""The bodies of the two routes that generate."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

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
# No value of these changes the answer. One model is served, whatever name a tool has built in.
IGNORED = {"model", "metadata", "store", "service_tier", "prompt_cache_retention", "prompt_cache_options"}
# Requests share a prefix cache only if they agree in all that tells callers apart. `cache_salt` is vLLM's.
OWNER_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
OWNER_HEADERS = ("openai-organization", "openai-project")
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
SOME = Field(min_length=1, fail_fast=True)  # an error for each item of a long list would take 500 times its memory
TokenIds = Annotated[list[StrictInt], SOME]
Conversation = Annotated[list[InstanceOf[dict[str, Any]]], Field(fail_fast=True)]  # `core` checks roles and content


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """What both routes take. The defaults are OpenAI's."""

    defaults: ClassVar[dict[str, Any]]

    prompts: list[Any]
    n: Annotated[int, Field(ge=1)] = 1  # choices for each
    tools: Any = None  # `core` checks these
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    options: dict[str, Any] = {}  # the keywords for `stream`; `parse` sets them, and no client can

    @classmethod
    def parse(cls, content: bytes, headers: Mapping[str, str]) -> Self:
        given = _given_fields(content)
        own = {field.alias or name for name, field in cls.model_fields.items() if name != "options"}
        known = own.union(SETTINGS, NEUTRAL, IGNORED, OWNER_FIELDS)
        for name, value in given.items():
            if value not in NEUTRAL.get(name, [value]):
                raise _unsupported(name, ", and this value would change the answer")
            if name not in known:
                raise _unsupported(name[:80])
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            mistake = error.errors(include_input=False)[0]
            code = "missing_required_parameter" if mistake["type"] == "missing" else "invalid_type"
            raise ApiError(400, f"{mistake['loc'][0]}: {mistake['msg']}.", str(mistake["loc"][0]), code) from None
        caller = [*(given.get(name, "") for name in OWNER_FIELDS), *map(headers.get, OWNER_HEADERS)]
        owner = hashlib.sha256(repr(caller).encode()).hexdigest()  # a hash keeps a long name out of memory
        if not body.wants_answer:  # a text is scored in the pass that gives the first token
            given["max_tokens"] = 1
        body.options = {"temperature": 1.0, "owner": owner} | cls.defaults | settings_of(given) | body._own_options()
        return body

    @property
    def wants_answer(self) -> bool:
        return True

    def streams(self, pair: Pair) -> list[Stream]:
        """One for each choice. This only tokenizes: nothing more is computed until they are read."""
        first = self.options.get("seed")
        seeds = [{"seed": None if first is None else (first + number) % SEEDS} for number in range(self.n)]
        return [stream(pair, prompt, **self.options | seed) for prompt in self.prompts for seed in seeds]

    @abstractmethod
    def _own_options(self) -> dict[str, Any]: ...


class ChatBody(Body):
    defaults = {"max_new_tokens": UNTIL_THE_CONTEXT_IS_FULL}

    prompts: Annotated[list[Conversation], Field(alias="messages"), BeforeValidator(lambda messages: [messages])]
    logprobs: bool = False
    top_logprobs: int = 0

    def _own_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        for place, message in enumerate(self.prompts[0]):
            for name in filter(message.get, ("function_call", "audio")):
                raise _unsupported(f"messages[{place}].{name}")
        logprobs = checked("top_logprobs", self.top_logprobs, "logprobs") if self.logprobs else None
        return {name: getattr(self, name) for name in TOOL_FIELDS} | {"logprobs": logprobs}


def _one_or_several(prompt: Any) -> Any:
    return prompt if type(prompt) is list and not (prompt and type(prompt[0]) is int) else [prompt]


class CompletionBody(Body):
    defaults = {"max_new_tokens": 16, "raw": True}

    prompts: Annotated[list[str | TokenIds], SOME, Field(alias="prompt"), BeforeValidator(_one_or_several)]
    max_tokens: Any = None
    echo: bool = False
    logprobs: int | None = None

    @property
    def wants_answer(self) -> bool:
        return self.max_tokens != 0

    def _own_options(self) -> dict[str, Any]:
        if self.tools or self.tool_choice not in (None, "none", "auto"):
            raise _unsupported("tools" if self.tools else "tool_choice", " in a completion")
        logprobs = checked("logprobs", self.logprobs, "logprobs")
        return {"logprobs": logprobs, "prompt_logprobs": logprobs if self.echo else None}


def _given_fields(content: bytes) -> dict[str, Any]:
    try:
        fields = from_json(content, allow_inf_nan=False)  # it also refuses half a character, and deep nesting
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def _unsupported(param: str, detail: str = "") -> ApiError:
    return ApiError(400, f"{param} is not supported{detail}. Leave it out.", param, "unsupported_parameter")
