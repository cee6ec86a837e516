"""What data sets and batch formats call the parts of a prompt, as `formats.field_name` spells them."""

import re

CONVERSATIONS = ("messages", "conversations", "conversation")
QUESTIONS = (
    *("prompt", "prompts", "turns", "question", "questions", "instruction", "instructions", "query", "problem"),
    "stem",
)
ASKING = (*CONVERSATIONS, *QUESTIONS)
FINISHED = (*CONVERSATIONS, "prompt", "turns")  # written for a model, where a question may be one column of several
TEXTS = ("text", "input", "inputs")  # the prompt, where nothing else is
HEADINGS = (*QUESTIONS, *CONVERSATIONS, *TEXTS)

# What a question is about, in the order that they follow it.
MATERIAL = (*TEXTS, "body", "context", "passage", "paragraph", "story", "article", "document", "choices", "options")
LETTERED = re.compile(r"(?:option|choice|op)?_?([a-j])|(?:option|choice)_?(\d)")  # a field for each choice
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction", "systemprompt")
HISTORY = ("history", "chat_history")
PREDICTIONS = ("prediction", "prediction.content", "predicted_output")  # the second is OpenAI's
GROUPS = ("group", "category")
IDS = ("custom_id", "id")
# How a row asks to be answered, in each vendor's spelling, with OpenAI's name for it.
DECODING = {name: name for name in ("max_tokens", "max_completion_tokens", "response_format", "stop", "seed")}
DECODING |= {name: name for name in ("temperature", "top_p", "top_k", "min_p", "logit_bias")}
DECODING |= {f"{name}_penalty": f"{name}_penalty" for name in ("frequency", "presence", "repetition")}
DECODING |= dict.fromkeys(("max_new_tokens", "max_output_tokens", "maxoutputtokens"), "max_tokens")
DECODING |= {"stop_sequences": "stop", "stopsequences": "stop", "topp": "top_p", "topk": "top_k"}
KNOWN = frozenset((*ASKING, *MATERIAL, *SYSTEM, *HISTORY, *DECODING))

# Lists with a prompt for each item, even beside an instruction.
LISTS = ("prompts", "questions", "queries", "inputs", "texts", "instances", "instructions")
# Objects whose fields count as the row's own. The first hold a request to an API, which has its own words.
REQUESTS = ("body", "params", "request", "modelinput")
WRAPPERS = (*REQUESTS, "row", "item", "vars", "inputs", "input", "question", "prompt")
IN_A_REQUEST = {"instructions": "system", "preamble": "system", "contents": "messages", "inputtext": "prompt"}

# Words in the name of any other field, which tell whether its text could belong to the prompt.
ASIDE = re.compile(
    r"(answer|output|response|completion|continuation|solution|target|reference|expected|ideal|gold|truth|label"
    r"|chosen|rejected|explanation|rationale|reasoning|equation|formula|generation|prediction|test|rubric|score"
    r"|id|name|title|topic|subject|tag|keyword|type|category|subcategory|domain|level|url|source|author|license|date"
    r"|created|updated|time|timestamp|meta|metadata|note|comment|remark|canary)s?"
)
PART = re.compile(
    r"(context|ctx|passage|document|doc|text|content|input|instruction|system|choice|option|code|snippet|table|schema"
    r"|sentence|premise|hypothesis|background|transcript|dialogue|email|template|prefix|suffix"
    r"|preamble|example|data|word|phrase|persona|developer)s?\d*"
)
