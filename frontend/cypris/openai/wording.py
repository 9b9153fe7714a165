"""From deltas to OpenAI's replies and stream chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from cypris.generation import Choice, Delta, Generation
from cypris.http.replies import Json
from cypris.openai.requests import plain_message, split_prompts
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
        name = model.resolve_name(body.model)
        self._head = {"id": self.id, "object": self.CHUNK_OBJECT, "created": int(time.time()), "model": name}
        self._final_usage = bool(body.stream_options and body.stream_options.include_usage is not False)
        self._running_usage = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        self._begun: set[Choice] = set()

    def size(self, deltas: list[Delta]) -> int:
        opening = {delta.choice for delta in deltas} - self._begun  # A prompt's scores go out once, at the start.
        tokens = len(deltas) + sum(len(choice.prompt_scores) for choice in opening)
        return BYTES_PER_VALUE * tokens * (1 + (self._generation.request.sampling.logprobs or 0))

    def whole(self, deltas: list[Delta]) -> Json:
        by_choice: dict[Choice, list[Delta]] = {choice: [] for choice in self._generation.choices}
        for delta in deltas:
            by_choice[delta.choice].append(delta)
        choices = list(map(self._whole_choice, by_choice.values()))
        return {**self._head, "object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage()}

    def chunks(self, deltas: list[Delta]) -> Iterator[Json]:
        """One choice and one token to a chunk: some clients read no more than that."""
        for delta in deltas:
            if delta.choice not in self._begun:
                self._begun.add(delta.choice)
                if opening := self._opening(delta.choice):
                    yield self._chunk(opening)
            if delta.text or delta.finish or delta.score:
                yield self._chunk(self._streamed_choice(delta))

    def closing_chunks(self) -> list[Json]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._final_usage else []

    @abstractmethod
    def _opening(self, choice: Choice) -> Json | None:
        """What a stream sends of a choice before its first token."""

    @abstractmethod
    def _streamed_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _whole_choice(self, deltas: list[Delta]) -> Json: ...

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._head, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._usage()
        return chunk

    def _usage(self) -> Json:
        prompt, output = self._generation.prompt_tokens, self._generation.output_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self._generation.cached_tokens},
        }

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
        if not self._body.echo:
            return None
        logprobs = self._logprobs(self._scored_prompt(choice)) if self._with_logprobs else None
        return {"index": choice.index, "text": self._echoes[choice.index], "logprobs": logprobs, "finish_reason": None}

    def _streamed_choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(self._scored_output([delta])) if self._with_logprobs else None
        return {"index": delta.choice.index, "text": delta.text, "logprobs": logprobs, **_ending(delta)}

    def _whole_choice(self, deltas: list[Delta]) -> Json:
        choice, logprobs = deltas[0].choice, None
        if self._with_logprobs:
            logprobs = self._logprobs(self._scored_prompt(choice) + self._scored_output(deltas))
        text = self._echoes[choice.index] + "".join(delta.text for delta in deltas)
        return {"index": choice.index, "text": text, "logprobs": logprobs, **_ending(deltas[-1])}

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
            "tokens": [self._token_text(token) for token, _, _ in scored],
            "token_logprobs": [score and score.logprob for _, score, _ in scored],
            "top_logprobs": [score and self._alternatives(token, score) for token, score, _ in scored],
            "text_offset": [offset for _, _, offset in scored],
        }

    def _alternatives(self, token: int, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens and the actual one. Of two that are spelled alike, the likelier is kept."""
        alternatives: dict[str, float] = {}
        for other, logprob in zip([*score.top_ids, token], [*score.top_logprobs, score.logprob], strict=True):
            alternatives.setdefault(self._token_text(other), logprob)
        return alternatives


class ChatWording(_Wording):
    ID_PREFIX, WHOLE_OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, generation: Generation, role: str) -> None:
        super().__init__(body, model, generation)
        last = plain_message(body.messages[-1], "messages")
        self._role = role if body.add_generation_prompt else last["role"]
        self._echo = last["content"] if body.echo and last["role"] == self._role else ""
        self._with_logprobs = body.logprobs

    def _opening(self, choice: Choice) -> Json:
        message = {"role": self._role, "content": self._echo}
        return {"index": choice.index, "delta": message, "logprobs": None, "finish_reason": None}

    def _streamed_choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs([delta])
        return {"index": delta.choice.index, "delta": {"content": delta.text}, "logprobs": logprobs, **_ending(delta)}

    def _whole_choice(self, deltas: list[Delta]) -> Json:
        message = {"role": self._role, "content": self._echo + "".join(delta.text for delta in deltas)}
        last = deltas[-1]
        return {"index": last.choice.index, "message": message, "logprobs": self._logprobs(deltas), **_ending(last)}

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
        return {"token": self._token_text(token), "logprob": logprob, "bytes": list(self._vocabulary[token])}
