"""From deltas to OpenAI's replies and stream chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import ClassVar

from cypris.bodies.decoding import Json
from cypris.calls.pieces import Answer
from cypris.generation import Choice, Delta, Generation
from cypris.openai.assistant import Assistant
from cypris.openai.messages import plain_message, written_text
from cypris.openai.requests import opens_a_turn, split_prompts
from cypris.openai.schema import ChatBody, CompletionBody, GenerationBody
from cypris.served_model import ServedModel
from cypris.text.detokenizer import Detokenizer, detokenize
from cypris_proto.sampling import TokenScore

BYTES_PER_VALUE = 32  # Of a token or a logprob, in a reply.


class _Wording(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: GenerationBody, model: ServedModel, generation: Generation) -> None:
        self.id = f"{self.ID_PREFIX}-{secrets.token_hex(16)}"
        self._generation, self._vocabulary = generation, model.prompts.vocabulary
        name = model.reply_name(body.model)
        self._head = {"id": self.id, "object": self.CHUNK_OBJECT, "created": int(time.time()), "model": name}
        self._final_usage = bool(body.stream_options and body.stream_options.include_usage is not False)
        self._running_usage = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self._as_ids, self._prompt_top = body.return_tokens_as_token_ids, body.prompt_logprobs
        self._begun: set[Choice] = set()
        self._streamed_tokens = self._streamed_reasoning = 0  # The generation's own counts run ahead of the chunks.

    def size(self, deltas: list[Delta]) -> int:
        sampling = self._generation.request.sampling
        values = len(deltas) * (1 + (sampling.logprobs or 0))
        if sampling.prompt_logprobs is not None:  # A prompt's scores go out once, at the start.
            opening = {delta.choice for delta in deltas} - self._begun
            values += sum(len(choice.prompt_scores) for choice in opening) * (1 + sampling.prompt_logprobs)
        return BYTES_PER_VALUE * values

    def whole(self, deltas: list[Delta]) -> Json:
        choices = list(map(self._whole_choice, self._generation.by_choice(deltas)))
        usage = self._usage(self._generation.output_tokens, self._generation.reasoning_tokens)
        return {**self._head, "object": self.WHOLE_OBJECT, "choices": choices, "usage": usage}

    def chunks(self, deltas: list[Delta]) -> Iterator[Json]:
        """One choice and one token to a chunk: some clients read no more than that."""
        for delta in deltas:
            if delta.choice not in self._begun:
                self._begun.add(delta.choice)
                if opening := self._opening(delta.choice):
                    yield opening
            self._streamed_tokens += delta.token is not None
            self._streamed_reasoning += delta.reasoning_tokens
            if (delta.text or delta.finish or delta.score) and (choice := self._streamed_choice(delta)):
                yield self._chunk(choice)

    def closing_chunks(self) -> list[Json]:
        usage = self._usage(self._streamed_tokens, self._streamed_reasoning)
        return [{**self._head, "choices": [], "usage": usage}] if self._final_usage else []

    @abstractmethod
    def _opening(self, choice: Choice) -> Json | None:
        """The chunk that a stream sends of a choice before its first token."""

    @abstractmethod
    def _streamed_choice(self, delta: Delta) -> Json | None: ...

    @abstractmethod
    def _whole_choice(self, deltas: list[Delta]) -> Json: ...

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._head, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._usage(self._streamed_tokens, self._streamed_reasoning)
        return chunk

    def _usage(self, output: int, reasoning: int) -> Json:
        prompt = self._generation.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }

    def _prompt_logprobs(self, choice: Choice) -> Json:
        """vLLM's field, if it was asked for."""
        if self._prompt_top is None:
            return {}
        return {"prompt_logprobs": [None, *map(self._ranked, choice.spec.tokens[1:], choice.prompt_scores)]}

    def _ranked(self, token: int, score: TokenScore) -> Json:
        likeliest = zip(score.top_ids[: self._prompt_top], score.top_logprobs, count(1))
        return {
            str(other): {"logprob": logprob, "rank": rank, "decoded_token": self._token_text(other)}
            for other, logprob, rank in [(token, score.logprob, score.rank), *likeliest]
        }

    def _token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._token_text(token)

    def _token_text(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it, which keeps different tokens apart."""
        spelling = self._vocabulary[token]
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _ending(delta: Delta) -> Json:
    return {"finish_reason": delta.finish, "stop_reason": delta.stop_reason}


Scored = tuple[int, TokenScore | None, int]  # A token, its score, and where its text starts.


class CompletionWording(_Wording):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, generation: Generation) -> None:
        super().__init__(body, model, generation)
        self._body, self._bos_id = body, model.prompts.bos_id
        self._with_logprobs = body.logprobs is not False
        self._echoes = [""] * len(generation.choices)
        if body.echo:
            prompts = zip(split_prompts(body), generation.choices[:: body.n], strict=True)
            self._echoes = [text for prompt, choice in prompts for text in [self._echo(prompt, choice)] * body.n]

    def _opening(self, choice: Choice) -> Json | None:
        if not self._body.echo and self._prompt_top is None:
            return None
        logprobs = self._logprobs(self._scored_prompt(choice)) if self._with_logprobs else None
        opening = {
            "index": choice.index,
            "text": self._echoes[choice.index],
            "logprobs": logprobs,
            "finish_reason": None,
        }
        return self._chunk(opening | self._prompt_logprobs(choice))

    def _streamed_choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(self._scored_output([delta])) if self._with_logprobs else None
        return {"index": delta.choice.index, "text": delta.text, "logprobs": logprobs, **_ending(delta)}

    def _whole_choice(self, deltas: list[Delta]) -> Json:
        choice, logprobs = deltas[0].choice, None
        if self._with_logprobs:
            logprobs = self._logprobs(self._scored_prompt(choice) + self._scored_output(deltas))
        text = self._echoes[choice.index] + "".join(delta.text for delta in deltas)
        whole = {"index": choice.index, "text": text, "logprobs": logprobs, **_ending(deltas[-1])}
        return whole | self._prompt_logprobs(choice)

    def _echo(self, prompt: str | list[int], choice: Choice) -> str:
        if isinstance(prompt, str) and not self._body.truncate_prompt_tokens:
            return prompt
        return detokenize(self._vocabulary, choice.spec.tokens)

    def _scored_prompt(self, choice: Choice) -> list[Scored]:
        if not self._body.echo:
            return []
        tokens, echo = choice.spec.tokens, self._echoes[choice.index]
        unseen_bos = tokens[0] == self._bos_id and not echo.startswith(self._token_text(tokens[0]))
        detokenizer, scored = Detokenizer(self._vocabulary, skip_special=False), []
        for position, (token, score) in enumerate(zip(tokens, [None, *choice.prompt_scores], strict=True)):
            scored.append((token, score, detokenizer.length))
            if position or not unseen_bos:
                detokenizer.push(token)
        return scored

    def _scored_output(self, deltas: list[Delta]) -> list[Scored]:
        start = len(self._echoes[deltas[0].choice.index])
        return [(delta.token, delta.score, start + delta.offset) for delta in deltas if delta.token is not None]

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._token_name(token) for token, _, _ in scored],
            "token_logprobs": [score and score.logprob for _, score, _ in scored],
            "top_logprobs": [score and self._alternatives(token, score) for token, score, _ in scored],
            "text_offset": [offset for _, _, offset in scored],
        }

    def _alternatives(self, token: int, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens and the actual one. Of two that are spelled alike, the likelier is kept."""
        alternatives: dict[str, float] = {}
        likeliest = zip(score.top_ids[: self._body.logprobs], score.top_logprobs, strict=False)
        for other, logprob in [*likeliest, (token, score.logprob)]:
            alternatives.setdefault(self._token_name(other), logprob)
        return alternatives


class ChatWording(_Wording):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, generation: Generation, role: str) -> None:
        super().__init__(body, model, generation)
        last = plain_message(body.messages[-1], "messages")
        self._role = role if opens_a_turn(body) else last["role"]
        self._echo = written_text(last) if body.echo and last["role"] == self._role else ""
        self._with_logprobs, self._thinks = body.logprobs, model.chat.thinking is not None
        self._assistant = Assistant(body)

    def whole(self, deltas: list[Delta]) -> Json:
        return super().whole(deltas) | self._prompt_logprobs(self._generation.choices[0])

    def _opening(self, choice: Choice) -> Json:
        message = {"role": self._role, "content": self._echo}
        chunk = self._chunk({"index": choice.index, "delta": message, "logprobs": None, "finish_reason": None})
        return chunk if choice.index else chunk | self._prompt_logprobs(choice)

    def _streamed_choice(self, delta: Delta) -> Json | None:
        index, message = delta.choice.index, {"content": delta.text}
        if delta.parsed is not None:
            message = self._assistant.delta(index, delta.parsed, is_last=delta.finish is not None)
            if not (message or delta.finish or delta.score):
                return None
        return {"index": index, "delta": message, "logprobs": self._logprobs([delta]), **self._ending(delta)}

    def _whole_choice(self, deltas: list[Delta]) -> Json:
        last, message = deltas[-1], {"role": self._role}
        if last.parsed is None:
            message["content"] = self._echo + "".join(delta.text for delta in deltas)
        else:
            message |= self._assistant.whole([Answer(self._echo), *(one for delta in deltas for one in delta.pieces)])
        return {
            "index": last.choice.index,
            "message": message,
            "logprobs": self._logprobs(deltas),
            **self._ending(last),
        }

    def _ending(self, delta: Delta) -> Json:
        if delta.finish and delta.choice.called:
            return _ending(delta) | {"finish_reason": self._assistant.finish_reason}
        return _ending(delta)

    def _usage(self, output: int, reasoning: int) -> Json:
        usage = super()._usage(output, reasoning)
        if self._thinks:
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        if not self._with_logprobs:
            return None
        content = [
            self._entry(delta.token, score.logprob)
            | {"top_logprobs": list(map(self._entry, score.top_ids, score.top_logprobs))}
            for delta in deltas
            if delta.token is not None and (score := delta.score)
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._token_name(token), "logprob": logprob, "bytes": list(self._vocabulary[token])}
