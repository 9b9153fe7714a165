"""What `LLM` returns, under vLLM's names, and its wording from deltas."""

from dataclasses import dataclass, field

from cypris.calls.pieces import Call, Reply, gather
from cypris.generation import Delta, Generation, GenerationRequest
from cypris.text.detokenizer import detokenize
from cypris.text.vocabulary import Vocabulary
from cypris_proto.sampling import TokenScore


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # From 1.
    decoded_token: str


Logprobs = dict[int, Logprob]  # At one position: the actual token first, and then the likeliest.


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None  # With `logprobs`, as is the next.
    logprobs: list[Logprobs] | None
    finish_reason: str | None = None  # "stop", "length" or "tool_calls".
    stop_reason: int | str | None = None  # The caller's own stop string or token that matched.
    # `text` is all that the model wrote. These are its parts, and only a chat has other parts than the answer.
    content: str = field(default="", compare=False)
    reasoning: str = field(default="", compare=False)
    tool_calls: list[Call] = field(default_factory=list, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as tokens. A chat's is what the template made.
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # The first token has none.
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


@dataclass
class BeamSearchSequence:
    """`tokens` and `text` begin with the prompt, and the scores are the output's."""

    tokens: list[int]
    logprobs: list[Logprobs]
    cum_logprob: float
    text: str
    finish_reason: str | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # The best first.


def request_output(
    request_id: str, prompt: str | None, generation: Generation, deltas: list[Delta], vocabulary: Vocabulary
) -> RequestOutput:
    tokens, sampling = generation.request.prompts[0].tokens, generation.request.sampling
    prompt_logprobs: list[Logprobs | None] | None = None
    if sampling.prompt_logprobs is not None:
        scored = zip(tokens[1:], generation.choices[0].prompt_scores, strict=True)
        prompt_logprobs = [None, *(_logprobs(token, score, vocabulary) for token, score in scored)]
    outputs = [_completion(own, vocabulary, generation.request) for own in generation.by_choice(deltas)]
    return RequestOutput(request_id, prompt, tokens, prompt_logprobs, outputs, True, generation.cached_tokens)


def beam_search_output(result: RequestOutput, vocabulary: Vocabulary) -> BeamSearchOutput:
    def sequence(beam: CompletionOutput) -> BeamSearchSequence:
        tokens = result.prompt_token_ids + beam.token_ids
        text, ending = detokenize(vocabulary, tokens), (beam.finish_reason, beam.stop_reason)
        return BeamSearchSequence(tokens, beam.logprobs or [], beam.cumulative_logprob or 0.0, text, *ending)

    return BeamSearchOutput(list(map(sequence, result.outputs)))


def _completion(deltas: list[Delta], vocabulary: Vocabulary, request: GenerationRequest) -> CompletionOutput:
    last, scored = deltas[-1], request.sampling.logprobs is not None
    scores = [(delta.token, delta.score) for delta in deltas if delta.token is not None and delta.score]
    text = "".join(delta.text for delta in deltas)
    reply = Reply(answer=text)
    if request.layout:  # Then a stop string has cut only the pieces.
        reply = gather(piece for delta in deltas for piece in delta.pieces)
        if isinstance(stop := last.stop_reason, str) and stop in request.stop and stop in text:
            text = text[: text.rfind(stop)] + (stop if request.include_stop else "")
    return CompletionOutput(
        index=last.choice.index,
        text=text,
        token_ids=[delta.token for delta in deltas if delta.token is not None],
        cumulative_logprob=sum((score.logprob for _, score in scores), 0.0) if scored else None,
        logprobs=[_logprobs(token, score, vocabulary) for token, score in scores] if scored else None,
        finish_reason="tool_calls" if last.choice.called else last.finish,
        stop_reason=last.stop_reason,
        content=reply.answer,
        reasoning=reply.reasoning,
        tool_calls=reply.calls,
    )


def _logprobs(token: int, score: TokenScore, vocabulary: Vocabulary) -> Logprobs:
    ranked = {token: (score.rank, score.logprob)}
    ranked |= zip(score.top_ids, enumerate(score.top_logprobs, 1), strict=True)
    return {
        each: Logprob(logprob, rank, vocabulary[each].decode(errors="replace"))
        for each, (rank, logprob) in ranked.items()
    }
