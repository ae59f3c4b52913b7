"""The field table: the rows that routes share. A route lists its own, then picks from these.

A row drives parsing, bounds, `/docs` and the reference page. A test walks every route's rows and
demands an effect of each honoured one and a 400 for each refused one.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta

from router.contract import constraints, conversation
from router.contract.constraints import guided
from router.contract.field import Field, Served, Values, inert, into, refused
from router.contract.limits import (
    MAX_BAD_WORDS,
    MAX_CHOICES,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    REQUEST_ID_PATTERN,
)
from router.contract.tokens import logprob_count, read_logit_bias, token_ids

Count = Annotated[int, Meta(ge=0)]
CountOrAll = Annotated[int, Meta(ge=-1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[tuple[Stop, ...], Meta(max_length=MAX_STOPS)]
Word = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Scalar = str | bool | int | float
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def read_stop(stop: str | tuple[str, ...], _: Served) -> Values:
    return {"stop": tuple(filter(None, [stop] if isinstance(stop, str) else stop))}


def read_xargs(arguments: dict[str, Any], served: Served) -> Values:
    if arguments and not served.has_plugins:
        return {"ignored": ["vllm_xargs"]}
    return {"extra_args": {key: value for key, value in arguments.items() if value is not None}}


# fmt: off
MODEL = Field("model", str, "A served name; optional when one model is served.", lambda *_: {})
STREAM = Field("stream", bool, "Send the answer as server-sent events.")
MAX_TOKENS = Field("max_tokens", Count,
                   "A ceiling on each choice, clamped to the context. 0 only with `echo`.")

SAMPLING = (
    Field("temperature", Annotated[float, Meta(ge=0, le=2)], "Default 1. Below 1e-5 is greedy."),
    Field("top_p", Annotated[float, Meta(gt=0, le=1)], "Keep the likeliest tokens that reach it."),
    Field("top_k", CountOrAll, "Keep so many of the likeliest tokens. 0 and -1 are off."),
    Field("min_p", Annotated[float, Meta(ge=0, le=1)],
          "Drop tokens below this share of the likeliest one's probability."),
    Field("presence_penalty", Penalty, "Subtracted from each token that is in the output."),
    Field("frequency_penalty", Penalty, "Subtracted for each time a token is in the output."),
    Field("repetition_penalty", Annotated[float, Meta(gt=0, le=1e6)],
          "Scales down the tokens of the prompt and the output. 1 is off."),
    Field("seed", int, "Drawn when absent or -1. The one used comes back in `x-baton-seed`.",
          lambda seed, _: {} if seed == -1 else {"seed": seed}),
    Field("logit_bias", dict[str, Any], "Decimal token ids to biases, clamped to ±100.",
          read_logit_bias),
    Field("allowed_token_ids", Annotated[tuple[int, ...], Meta(min_length=1)],
          "The only tokens that may be drawn.", token_ids("allowed_token_ids")),
    Field("bad_words", Annotated[tuple[Word, ...], Meta(max_length=MAX_BAD_WORDS)],
          "Words whose last token is banned where it would complete them."),
    Field("stop_token_ids", tuple[int, ...], "More tokens that end a choice.",
          token_ids("stop_token_ids")),
    Field("ignore_eos", bool, "Go on past the model's end tokens."),
    Field("min_tokens", Count, "Do not stop before so many tokens, unless a grammar ends."),
    Field("vllm_xargs", dict[str, Scalar | list[Scalar] | None],
          "Arguments for plug-ins, which see them as `extra_args`.", read_xargs),
    Field("cache_salt", Annotated[str, Meta(max_length=1024)],
          "Only requests with the same salt share cached prompts."),
    Field("priority", int, "Lower runs sooner, and is preempted later. Default 0."),
)

STOP = (
    Field("stop", Stop | Stops, "Strings that end a choice. The first to complete wins.",
          read_stop),
    Field("include_stop_str_in_output", bool, "Keep the stop string in the text."),
    Field("skip_special_tokens", bool, "Leave special tokens out of the text. Default true."),
)

TEMPLATE_INPUTS = (
    Field("chat_template_kwargs", dict[str, Any], "Variables for the chat template."),
    refused("chat_template", "A request cannot supply a template: use the server's setting."),
)
TEMPLATE = (
    Field("add_generation_prompt", bool, "Open the assistant's turn. Default true."),
    Field("continue_final_message", bool, "Leave the last message open, to be continued."),
    *TEMPLATE_INPUTS,
)
MESSAGES = Field("messages", conversation.Messages, "The conversation, as text.",
                 conversation.read_messages, required=True)
TOOLS = Field("tools", conversation.Tools, "Functions that the model may call.",
              conversation.read_tools)
PARALLEL_TOOL_CALLS = Field("parallel_tool_calls", bool,
                            "Allow several calls in one answer. Default true.")
ADD_SPECIAL_TOKENS = Field("add_special_tokens", bool,
                           "Add the tokenizer's own, such as BOS. Default true, on chat false.")
THINKING_BUDGET = Field("thinking_token_budget", CountOrAll,
                        "End the reasoning after so many tokens. -1 is no budget.",
                        lambda budget, _: {} if budget < 0 else {"thinking_token_budget": budget})

STRUCTURED_OUTPUTS = Field("structured_outputs", constraints.StructuredOutputs,
                           "Exactly one constraint, with options.",
                           constraints.read_structured_outputs)
CONSTRAINTS = (
    Field("response_format", constraints.ResponseFormat,
          "`text`, `json_object`, `json_schema` or `structural_tag`.",
          constraints.read_response_format),
    STRUCTURED_OUTPUTS,
    *(row for at in ("", "nvext.") for row in (
        *(Field(f"{at}guided_{kind}", shape, f"As `structured_outputs.{kind}`.",
                guided(f"{at}guided_{kind}", kind))
          for kind, shape in [("json", constraints.Schema | str), ("regex", str),
                              ("choice", constraints.Choices), ("grammar", str)]),
        Field(f"{at}guided_whitespace_pattern", str,
              "As `structured_outputs.whitespace_pattern`.", into("whitespace_pattern")),
        inert(f"{at}guided_decoding_backend", "There is one backend, llguidance."),
    )),
)

INERT = (
    *map(inert, ("user", "metadata", "service_tier", "safety_identifier")),
    inert("store", "Nothing is stored."),
    inert("prompt_cache_key", "Prefixes are found by their tokens."),
    inert("prompt_cache_retention", "Prefixes stay cached while there is room."),
    inert("stream_options.include_obfuscation", "Chunks are never padded."),
)

# What chat and completions have in common.
CHOICES = (
    Field("n", Annotated[int, Meta(ge=1, le=MAX_CHOICES)],
          "Choices for each prompt, which is computed and counted once."),
    *SAMPLING,
    *STOP,
    *CONSTRAINTS,
    Field("prompt_logprobs", CountOrAll, "Score the prompt, with so many alternatives a token.",
          logprob_count("prompt_logprobs")),
    STREAM,
    Field("stream_options.include_usage", bool, "End with a chunk that holds the usage.",
          into("include_usage")),
    Field("stream_options.continuous_usage_stats", bool, "Put the usage so far in every chunk.",
          into("continuous_usage_stats")),
    ADD_SPECIAL_TOKENS,
    Field("truncate_prompt_tokens", CountOrAll,
          "Keep only the prompt's last so many tokens. -1 is as many as fit."),
    Field("return_token_ids", bool, "Add the ids of the prompt and of the output."),
    Field("return_tokens_as_token_ids", bool, "Write tokens in logprobs as `token_id:7`."),
    Field("request_id", Annotated[str, Meta(pattern=rf"^{REQUEST_ID_PATTERN}$(?!\n)")],
          "The id of the answer, as the `x-request-id` header also sets it."),
    Field("best_of", Annotated[int, Meta(ge=1)], "Refused above `n`: candidates are not ranked.",
          status="refused"),
    refused("use_beam_search", "Beam search is not served.", False),
    refused("length_penalty", "It belongs to beam search, which is not served.", 1),
    refused("logits_processors", "A request cannot name code: use the server's setting.", []),
    refused("logprob_token_ids", "Logprobs of chosen ids are not served.", []),
    refused("prompt_embeds", "Prompts are text or token ids."),
    refused("kv_transfer_params", "The server moves KV blocks by itself.", {}),
    refused("repetition_detection", "Not served: see the NoRepeatNGram plug-in."),
    refused("truncation_side", "Truncation keeps the end of the prompt.", "left"),
    refused("spaces_between_special_tokens", "Text is the tokens' own bytes, with nothing added.",
            False),
    inert("prompt_cache_options", "Every prefix is cached."),
    *INERT,
)
# fmt: on
