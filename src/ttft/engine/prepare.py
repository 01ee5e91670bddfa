"""From a request's body to work for the engine. Raises ApiError."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ttft.apis.serving import TOO_LONG, ApiError
from ttft.engine.backends.seam import Model
from ttft.engine.chat.answer import MARKERS, AnswerParser, Parser, ends_in_thought, knows_thoughts
from ttft.engine.chat.format_check import format_warning
from ttft.engine.chat.harmony import FINAL_HEADER, HARMONY_MARKERS, HarmonyParser, is_harmony
from ttft.engine.chat.requests import ChatRequest, Common, CompletionRequest, Json, parse
from ttft.engine.chat.template import ChatTemplate, TemplateError, with_first_token
from ttft.engine.constraint import Constraint, ConstraintError, Constraints
from ttft.engine.generation import Generation, Order
from ttft.engine.sampling import Sampler
from ttft.engine.text import TextStream
from ttft.schedule.plan import Request

_DEFAULT_COMPLETION_TOKENS = 16  # As in OpenAI's API.
# Text this much longer than the context is sampled first, so that it can be refused quickly.
_SUSPECT_CHARS_PER_TOKEN = 8


@dataclass(slots=True)
class Prepared:
    body: Common
    generation: Generation
    parser: Parser | None  # None for a plain completion.


class Preparer:
    """May be used from several threads at once."""

    def __init__(self, model: Model, context_tokens: int) -> None:
        self._model = model
        self._context_tokens = context_tokens
        self._template = ChatTemplate(model)
        self._constraints = Constraints(model)
        self._is_harmony = is_harmony(model.chat_template)
        self._may_think = knows_thoughts(model.chat_template or "")
        markers = {each.encode() for each in (HARMONY_MARKERS if self._is_harmony else MARKERS)}
        spelled = ((token, model.piece(token, True)) for token in model.control_tokens)
        self._markers = {token: text for token, text in spelled if text in markers}

    def format_warning(self) -> str | None:
        if not self._template.source:
            return None
        variables = {"enable_thinking": True}
        return format_warning(
            self._template.source,
            lambda messages, tools: self._template.render(messages, tools, variables),
        )

    def count_tokens(self, fields: Json) -> int:
        body = parse(fields, ChatRequest)
        return len(self._template.tokenize(self._rendered(body), _salt(body)))

    def prepare(self, fields: Json, is_chat: bool) -> Prepared:
        body: Common
        parser = None
        in_thought = False
        if is_chat:
            body = parse(fields, ChatRequest)
            tokens, in_thought = self._chat_tokens(body)
            parser = self._parser(body, in_thought)
        else:
            body = parse(fields, CompletionRequest)
            tokens = self._plain_tokens(body)
        self._check_length(len(tokens), is_chat)
        limit = body.token_limit
        room = self._context_tokens - len(tokens)
        if limit is None:
            limit = room if is_chat else _DEFAULT_COMPLETION_TOKENS
        max_tokens = room if limit < 0 else min(limit, room)
        generation = self.generation(Order(body, tokens, max_tokens, _salt(body), in_thought))
        return Prepared(body, generation, parser)

    def generation(self, order: Order, answered: Sequence[int] = ()) -> Generation:
        """It goes on after the tokens that another engine has `answered` and sent."""
        body = order.body
        is_chat = isinstance(body, ChatRequest)
        sampler = Sampler(self._model, body, order.prompt, self._constraint(body, order.in_thought))
        text = TextStream(self._chat_piece if is_chat else self._model.piece, body.stops)
        request = Request(
            order.prompt.copy(),
            order.max_tokens,
            time.monotonic(),
            body.priority or 0,
            order.salt,
            self._checkpoints(order.prompt, is_chat),
        )
        for token in answered:
            sampler.accept(token)
            text.feed(token)
            request.tokens.append(token)
        return Generation(order, request, sampler, text)

    def keep_state_before_question(self, request: Request) -> None:
        """For a prompt whose last question only stands in for the real one."""
        if request.checkpoints:
            request.checkpoints = set(self._message_ends(request.tokens)[-2:-1])

    def _rendered(self, body: ChatRequest) -> str:
        messages = [message.for_template() for message in body.messages]
        tools = msgspec.to_builtins(body.tools or [])
        try:
            text = self._template.render(messages, tools, body.template_variables)
        except TemplateError as error:
            raise ApiError(str(error), "messages") from None
        return text + FINAL_HEADER if self._is_harmony and body.is_constrained else text

    def _chat_tokens(self, body: ChatRequest) -> tuple[list[int], bool]:
        """And whether they end inside a thought."""
        self._check_sample(text := self._rendered(body), is_chat=True)
        if not (tokens := self._template.tokenize(text, _salt(body))):
            raise ApiError("The messages are empty.", "messages")
        return tokens, ends_in_thought(text)

    def _parser(self, body: ChatRequest, in_thought: bool) -> Parser:
        is_single = body.parallel_tool_calls is False
        if self._is_harmony and not body.is_constrained:
            return HarmonyParser(body.callable_functions, is_single)
        return AnswerParser(
            in_thought=in_thought,
            functions=body.callable_functions,
            must_call=body.must_call,
            is_json=body.answer_schema is not None,
            is_single=is_single,
            may_think=self._may_think,
        )

    def _constraint(self, body: Common, in_thought: bool) -> Constraint | None:
        schema = body.answer_schema
        must_call = isinstance(body, ChatRequest) and body.must_call
        if schema is None and not must_call:
            return None
        functions = body.callable_functions if isinstance(body, ChatRequest) else []
        param = "tools" if must_call else "response_format"
        is_strict = body.response_format is not None and body.response_format.is_strict
        try:
            answer = None if must_call else schema
            return self._constraints.build(answer, functions, in_thought, is_strict)
        except ConstraintError as error:
            raise ApiError(f"The schema in {param} can't be enforced: {error}", param) from None

    def _plain_tokens(self, body: CompletionRequest) -> list[int]:
        model = self._model
        prompt = body.prompt
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
            prompt = prompt[0]
        if isinstance(prompt, str):
            self._check_sample(prompt, is_chat=False)
            return with_first_token(model.tokenize(prompt), model) or [max(model.first_token, 0)]
        self._check_length(len(prompt), is_chat=False)
        tokens = [each for each in prompt if isinstance(each, int)]
        if (
            not prompt
            or tokens != prompt
            or not 0 <= min(tokens) <= max(tokens) < model.vocabulary_size
        ):
            raise ApiError(
                "prompt must be one text, or one list of this model's token ids.", "prompt"
            )
        return tokens

    def _check_sample(self, text: str, is_chat: bool) -> None:
        chars = _SUSPECT_CHARS_PER_TOKEN * self._context_tokens
        while 2 * chars < len(text):
            self._check_length(len(self._model.tokenize(text[:chars])), is_chat, "more than ")
            chars *= 4

    def _check_length(self, tokens: int, is_chat: bool, qualifier: str = "") -> None:
        if tokens >= self._context_tokens:
            param = "messages" if is_chat else "prompt"
            raise ApiError(
                f"The {qualifier}{tokens:,} tokens in {param} leave no room in the context length "
                f"of {self._context_tokens:,}.",
                param,
                code=TOO_LONG,
            )

    def _checkpoints(self, tokens: list[int], is_chat: bool) -> set[int]:
        """After the first message, which other conversations share, and after the last, which the
        next turn does."""
        if self._model.can_cut:
            return set()
        ends = self._message_ends(tokens)
        return {ends[0], ends[-1]} if is_chat and ends else {len(tokens) - 1}

    def _message_ends(self, tokens: list[int]) -> list[int]:
        return [at for at, token in enumerate(tokens[:-1], 1) if token in self._model.end_tokens]

    def _chat_piece(self, token: int) -> bytes:
        return self._markers.get(token) or self._model.piece(token)


def _salt(body: Common) -> int:
    if body.cache_prompt is False:
        return secrets.randbits(128)
    if not body.cache_salt:
        return 0
    return int.from_bytes(hashlib.sha256(body.cache_salt.encode()).digest()[:16])
