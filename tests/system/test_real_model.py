"""SmolLM2 in float32, through the real processes, gives transformers' greedy tokens and logprobs."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.support.models import SMOL, reference_logprobs
from tests.support.server import Server

NEW_TOKENS = 24
PROMPT = (
    "The lighthouse keeper climbed the hundred and twelve steps every evening, trimmed the wick, and wrote the "
    "weather in a green book. On the night of the great storm, however, he found that"
)
OTHERS = [f"{count} facts about {'very ' * count}old {thing}:" for count in range(1, 9) for thing in ("ships", "maps")]


@functools.cache
def reference():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return transformers.AutoTokenizer.from_pretrained(SMOL), model


@functools.cache
def expected(prompt):
    """The prompt's tokens and the greedy ones after them, and the logprobs that score all but the first."""
    tokenizer, model = reference()
    encoded = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**encoded, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
    return tokens, reference_logprobs(model, tokens)


def check(server, prompt, echo=False):
    reply = server.complete(prompt, max_tokens=NEW_TOKENS, temperature=0, logprobs=5, echo=echo)
    (tokens, logprobs), spell = expected(prompt), reference()[0].decode
    first = 1 if echo else reply.usage.prompt_tokens
    scores = reply.choices[0].logprobs
    assert scores.tokens[echo:] == [spell([token]) for token in tokens[first:]]
    lines = zip(
        tokens[first:], logprobs[first - 1 :], scores.token_logprobs[echo:], scores.top_logprobs[echo:], strict=True
    )
    for token, line, logprob, alternatives in lines:
        assert logprob == pytest.approx(line[token].item(), abs=1e-3)
        best = {spell([other]): line[other].item() for other in [*line.topk(5).indices.tolist(), token]}
        assert alternatives == pytest.approx(best, abs=1e-3)
    return reply.usage.prompt_tokens_details.cached_tokens


def check_together(server, prompts, echo=False):
    for prompt in prompts:
        expected(prompt)
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(lambda prompt: check(server, prompt, echo), prompts))


@pytest.fixture(scope="module")
def server():
    with Server("run", SMOL, "--dtype", "float32") as started:
        yield started


def test_alone_and_then_on_a_cache_hit(server):
    prompt = "Once. " + PROMPT
    assert check(server, prompt) == 0
    assert check(server, prompt) == 32
    assert check(server, prompt, echo=True) == 0  # Scoring a prompt needs the logits that a hit would skip.


def test_among_sixteen_others(server):
    check_together(server, [*OTHERS[:8], PROMPT, *OTHERS[8:]])


def test_a_reply_goes_on_where_every_token_that_starts_with_a_space_is_barred(server):
    fields = {"banned_strings": ["capital of "], "temperature": 0, "ignore_eos": True}
    for max_tokens in (3, 8):  # The third token is the one that is drawn again.
        reply = server.complete("Paris is the", max_tokens=max_tokens, **fields)
        (choice,) = reply.choices
        assert (reply.usage.completion_tokens, choice.finish_reason) == (max_tokens, "length")
        assert choice.text.startswith(" capital of") and "capital of " not in choice.text


def test_with_a_tiny_prefill_chunk():
    with Server("serve", "--model", SMOL, "--dtype", "float32", "--max-num-batched-tokens", 5) as server:
        check(server, PROMPT)
        check_together(server, [PROMPT, *OTHERS[:2]], echo=True)


def test_after_preemption():
    with Server("run", SMOL, "--dtype", "float32", "--num-gpu-blocks-override", 8, "--max-model-len", 128) as server:
        check_together(server, [PROMPT, *OTHERS[:8]])
        assert server.metric("num_preemptions_total") > 0


def test_chat_follows_the_models_template_and_stops_at_its_end_token(server):
    tokenizer, model = reference()
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt["input_ids"].shape[1] :]

    reply = server.chat(messages, temperature=0)
    assert reply.choices[0].message.content == tokenizer.decode(answer, skip_special_tokens=True)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", len(answer))
    assert server.send("/v1/tokenize", {"messages": messages})[2]["tokens"] == prompt["input_ids"][0].tolist()
