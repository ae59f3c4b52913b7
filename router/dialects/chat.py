"""`/v1/chat/completions`."""

from collections.abc import Sequence

from protocol.messages import Candidate, Delta, Head
from router.contract import conversation, fields
from router.contract.field import Field, into, refused
from router.contract.tokens import logprob_count
from router.dialects.chunks import ChunkDialect
from router.dialects.dialect import event
from router.dialects.route import Json


class ChatCompletions(ChunkDialect):
    path = "/v1/chat/completions"
    summary = "Answer a conversation."
    example = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    # fmt: off
    fields = (
        fields.MODEL,
        fields.MESSAGES,
        fields.MAX_TOKENS,
        Field("max_completion_tokens", fields.Count, "As `max_tokens`, which it overrides.",
              into("max_tokens")),
        Field("echo", bool, "Begin the answer with the message that it continues, if there is one.",
              into("echo_message")),
        Field("logprobs", bool, "Report each token's logprob and bytes.",
              lambda wanted, _: {"logprobs": 0} if wanted else {}),
        Field("top_logprobs", fields.CountOrAll,
              "Alternatives for each token, up to `max_logprobs`. -1 is all.",
              logprob_count("top_logprobs")),
        *fields.CHOICES,
        *fields.TEMPLATE,
        fields.TOOLS,
        Field("tool_choice", conversation.ToolChoice,
              "Whether to call a tool, which one, or from which `allowed_tools`.",
              conversation.read_tool_choice),
        fields.PARALLEL_TOOL_CALLS,
        Field("reasoning_effort", fields.Effort, "For the template. `none` turns thinking off."),
        fields.THINKING_BUDGET,
        Field("include_reasoning", bool, "Send the reasoning's text. Default true."),
        refused("functions", "This older form is not served: use tools.", []),
        refused("function_call", "This older form is not served: use tool_choice.", "none"),
        refused("documents", "Put them in messages or chat_template_kwargs.", []),
        refused("modalities", "Only text is served.", ["text"]),
        refused("audio", "Only text is served."),
        refused("mm_processor_kwargs", "Only text is served.", {}),
        refused("media_io_kwargs", "Only text is served.", {}),
        refused("prediction", "Drafts come from the prompt: put the predicted text there."),
        refused("verbosity", "Ask for the length in messages.", "medium"),
        refused("moderation", "The server runs no moderation."),
        refused("web_search_options", "The server runs no tools."),
    )
    # fmt: on
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        choices = ({"index": i, **role, "finish_reason": None} for i in range(self.params.n))
        return b"".join(event(self.chunk([choice])) for choice in choices)

    def prompt_keys(self, head: Head) -> Json:
        return self.about_prompt(0, head)

    def content(self, index: int, deltas: Sequence[Delta]) -> Json:
        text = "".join([delta.text for delta in deltas])
        chat = self.checked.request.chat
        if deltas[0].head and self.options.echo_message and chat and chat.continue_final_message:
            text = chat.messages[-1].content + text
        message: Json = {"content": text}
        if self.options.include_reasoning and (thought := "".join([d.reasoning for d in deltas])):
            message["reasoning"] = message["reasoning_content"] = thought
        if any(delta.calls for delta in deltas):
            message["tool_calls"] = self._calls(index, deltas)
        if len(message) > 1 and not text:
            message["content"] = None
        logprobs = None
        if self.params.logprobs is not None:
            entries = [delta.logprob for delta in deltas if delta.logprob]
            content = [
                self._token(entry.token) | {"top_logprobs": list(map(self._token, entry.top))}
                for entry in entries
            ]
            logprobs = {"content": content}
        if self.options.stream:
            return {"index": index, "delta": message, "logprobs": logprobs}
        return {"index": index, "message": {"role": "assistant", **message}, "logprobs": logprobs}

    def _calls(self, choice: int, deltas: Sequence[Delta]) -> list[Json]:
        calls: dict[int, Json] = {}
        for part in (part for delta in deltas for part in delta.calls or ()):
            place = {"index": part.index} if self.options.stream else {}
            call = calls.setdefault(part.index, {**place, "function": {"arguments": ""}})
            call["function"]["arguments"] += part.arguments
            if part.name is not None:
                call |= {"id": f"call_{self.stable_id(choice, part.index)}", "type": "function"}
                call["function"]["name"] = part.name
        return list(calls.values())

    def _token(self, token: Candidate) -> Json:
        data = None if token.data is None else list(token.data)
        return {"token": self.spell(token), "logprob": token.logprob, "bytes": data}
