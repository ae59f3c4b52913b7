"""`/tokenize` and `/detokenize`."""

from dataclasses import replace

from protocol.errors import Problem
from protocol.messages import Detokenize, Detokenized
from router.contract import fields
from router.contract.field import Field
from router.contract.tokens import read_prompt, token_ids
from router.dialects.route import Route


class Tokenize(Route):
    path = "/tokenize"
    summary = "The token ids of a prompt, or of a conversation in its chat template."
    example = {"prompt": "Hello"}
    fields = (
        fields.MODEL,
        Field("prompt", str, "Text. Give this or `messages`.", read_prompt),
        replace(fields.MESSAGES, required=False),
        fields.TOOLS,
        fields.ADD_SPECIAL_TOKENS,
        *fields.TEMPLATE,
        Field("return_token_strs", bool, "Add each token's name in the vocabulary."),
    )

    async def respond(self) -> None:
        request, broken = self.checked.request, {problem.param for problem in self.checked.problems}
        if not (request.prompts or request.chat or broken & {"prompt", "messages"}):
            self.checked.add(Problem("prompt", "is required, unless messages is given"))
        prepared = await self.prepare(count_only=True)
        (tokens,) = prepared.prompts
        answer = {"count": len(tokens), "max_model_len": self.pool.max_model_len, "tokens": tokens}
        await self.exchange.send_json(answer | {"token_strs": prepared.token_strs})


class Detokenizer(Route):
    path = "/detokenize"
    summary = "The text of token ids."
    example = {"tokens": [1, 2, 3]}
    fields = (
        fields.MODEL,
        Field("tokens", tuple[int, ...], "Token ids.", token_ids("token_ids"), required=True),
    )

    async def respond(self) -> None:
        tokens = list(self.options.token_ids)
        reply: Detokenized = await self.pool.call(lambda call: Detokenize(call, tokens))
        self.checked.add(*reply.problems)
        self.finish_checks()
        await self.exchange.send_json({"prompt": reply.text})
