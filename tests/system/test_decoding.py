"""Bans, best_of, beam search and scores, over HTTP. The tiny model's tokens are bytes, and words like " aaab"."""

import json
import socket
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
import torch
import transformers

from tests.support.models import VOCAB, reference_logprobs
from tests.support.server import Server, eventually

END = 1
PAGES = 4096
PROMPT = list(range(40, 77))
COUNTERS = ["prompt_tokens_total", "time_to_first_token_seconds_count", "e2e_request_latency_seconds_count"]


@pytest.fixture(scope="module")
def server(tiny):
    flags = [
        "--dtype",
        "float32",
        "--max-logprobs",
        3,
        "--return-tokens-as-token-ids",
        "--num-gpu-blocks-override",
        PAGES,
    ]
    with Server("run", tiny, *flags, OMP_NUM_THREADS="1") as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture(scope="module")
def reference(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)


def ids(choice):
    return [int(name.removeprefix("token_id:")) for name in choice.logprobs.tokens]


def encode(server, text):
    return server.send("/tokenize", {"prompt": text})[2]["tokens"]


def counts(server):
    ended = [server.metric("request_success_total", finished_reason=why) for why in ("stop", "length", "abort")]
    return torch.tensor([*map(server.metric, COUNTERS), sum(ended[:2]), ended[2]])


def test_min_tokens_holds_off_end_tokens_stop_tokens_and_stop_strings(server):
    (letter,) = encode(server, "a")
    for token, fields in [(END, {}), (letter, {"stop_token_ids": [letter]}), (letter, {"stop": "a"})]:
        reply = server.complete("Hi", min_tokens=5, logit_bias={token: 100}, **fields)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (6, "stop")
    assert reply.choices[0].text == "aaaaa"


def test_allowed_and_banned_tokens(server):
    a, b, c = encode(server, "abc")
    fields = {"allowed_token_ids": [a, b, c], "custom_token_bans": [c], "logit_bias": {a: 50, c: 100}}
    assert server.complete("Hi", max_tokens=6, token_ban_ranges=[[[a], 1, 3]], **fields).choices[0].text == "abbbaa"


@pytest.mark.parametrize("field", ["banned_strings", "bad_words"])
@pytest.mark.parametrize("sampler", [{}, {"mirostat_mode": 2, "mirostat_tau": 1.2, "mirostat_eta": 0.5}])
def test_an_odd_spelling_of_a_phrase_is_as_if_it_had_been_masked(server, field, sampler):
    """The phrase's usual tokens are single bytes, and the device bans those. The frontend finds the word tokens."""
    (b, dot), word = encode(server, "b."), 258
    fields = {"logit_bias": {word: 100, b: 100, dot: 100}, "temperature": 5, "seed": 1, "logprobs": 0, **sampler}
    masks = []
    while True:
        tokens = ids(server.complete(PROMPT, max_tokens=24, token_ban_ranges=masks, **fields).choices[0])
        if (word, b) not in (pairs := list(pairwise(tokens))):
            break
        masks.append([[b], pairs.index((word, b)) + 1, 1])

    before = counts(server)
    reply = server.complete(
        PROMPT, max_tokens=24, echo=True, cache_salt=f"{field}{sampler}", **{field: ["aaaab"]}, **fields
    )
    assert (counts(server) - before).tolist() == [len(PROMPT), 1, 1, 1, 0]
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (24, 0)
    assert len(masks) > 1 and ids(reply.choices[0]) == PROMPT + tokens
    chunks = server.complete(PROMPT, max_tokens=24, stream=True, **{field: ["aaaab"]}, **fields)
    assert [token for chunk in chunks for token in ids(chunk.choices[0])] == tokens


def test_tokens_that_would_complete_a_string_alike_are_banned_together(server):
    """Every word starts with a space, and there are more words than retries."""
    (b,) = encode(server, "b")
    bias = dict.fromkeys(range(258, VOCAB), 100) | {b: 50}
    fields = {"logit_bias": bias, "token_ban_ranges": [[list(range(258, VOCAB)), 0, 1]], "banned_strings": ["b "]}
    assert server.complete("Hi", max_tokens=4, **fields).choices[0].text == "bbbb"


def test_a_choice_ends_when_a_phrase_cannot_be_avoided(server):
    words = list(range(258, 298))
    spelled = [server.send("/detokenize", {"tokens": [258, word]})[2]["prompt"] for word in words]
    fields = {"allowed_token_ids": words, "logit_bias": {258: 100}}
    (choice,) = server.complete("Hi", bad_words=spelled, **fields).choices
    assert (choice.text, choice.finish_reason, " " + choice.stop_reason in spelled) == (" aaaa", "stop", True)


def test_a_choice_ends_when_a_retry_would_leave_no_token(server):
    (b,) = encode(server, "b")
    fields = {"allowed_token_ids": [b, 258, 259], "token_ban_ranges": [[[258, 259], 0, 1], [[b], 1, 1]]}
    (choice,) = server.complete("Hi", banned_strings=["b "], **fields).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("b", "stop", "b ")


def test_bans_that_leave_no_token_on_the_way_are_the_callers_fault(server):
    (a,) = encode(server, "a")
    for bans in ({"banned_strings": ["aa"]}, {"token_ban_ranges": [[[a], 1, 2]]}):
        status, _, reply = server.send("/v1/completions", {"prompt": "Hi", "allowed_token_ids": [a], **bans})
        assert status == 400 and "no token to pick at output position 1" in reply["error"]["message"]


def test_best_of_returns_the_likeliest_samples(server):
    prompts, fields = [PROMPT, PROMPT[:5]], {"seed": 2, "max_tokens": 6}
    sampled = server.complete(prompts, n=5, logprobs=0, **fields).choices
    for choice in sampled:
        choice.rank = choice.index // 5, -sum(choice.logprobs.token_logprobs)
    ranked = [choice.text for choice in sorted(sampled, key=lambda choice: choice.rank)]
    reply = server.complete(prompts, n=2, best_of=5, **fields)
    assert [choice.text for choice in reply.choices] == ranked[:2] + ranked[5:7]
    assert [(choice.index, choice.logprobs) for choice in reply.choices] == [(index, None) for index in range(4)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT) + 5, 24)


def searched(reference, width, ends, **rules):
    rules |= {"num_beams": width, "num_return_sequences": width, "max_new_tokens": 12, "do_sample": False}
    rows = reference.generate(torch.tensor([PROMPT]), eos_token_id=ends, pad_token_id=END, **rules)[:, len(PROMPT) :]
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows.tolist()]


@pytest.mark.parametrize(
    ("width", "length_penalty", "early_stopping", "min_tokens"),
    [(2, 1, False, 0), (4, 1, False, 0), (4, 1, True, 0), (4, 0, False, 0), (4, 2, "never", 0), (5, -1, False, 4)],
)
def test_beams_equal_transformers(server, reference, width, length_penalty, early_stopping, min_tokens):
    ends, rules = list(range(END, VOCAB, 8)), {"length_penalty": length_penalty, "early_stopping": early_stopping}
    expected = searched(reference, width, ends, min_new_tokens=min_tokens, **rules)
    fields = {"use_beam_search": True, "max_tokens": 12, "stop_token_ids": ends, "min_tokens": min_tokens, **rules}
    choices = server.complete(PROMPT, n=width, logprobs=2, **fields).choices
    assert list(map(ids, choices)) == expected
    assert [choice.finish_reason for choice in choices] == ["stop" if row[-1] in ends else "length" for row in expected]
    scores = reference_logprobs(reference, PROMPT + expected[0])[len(PROMPT) - 1 :]
    assert choices[0].logprobs.token_logprobs == pytest.approx(scores[:, expected[0]].diag().tolist(), abs=1e-3)
    assert all(len(top) <= 3 for top in choices[0].logprobs.top_logprobs)
    assert server.complete(PROMPT, best_of=width, temperature=0, **fields).choices[0].text == choices[0].text


def test_a_search_counts_as_one_request_and_can_be_streamed(server, reference):
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 12, "logprobs": 0, "cache_salt": "search"}
    before, lines = counts(server), server.log.count(" finished: ")
    reply = server.complete(PROMPT, prompt_logprobs=0, **fields)
    assert (counts(server) - before).tolist() == [len(PROMPT), 1, 1, 1, 0]
    eventually(lambda: server.log.count(" finished: ") == lines + 1)
    assert list(map(ids, reply.choices)) == searched(reference, 3, [END])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(PROMPT), 36)
    assert [len(choice.prompt_logprobs) for choice in reply.choices] == [len(PROMPT)] * 3

    *chunks, last = server.complete(PROMPT, stream=True, stream_options={"include_usage": True}, **fields)
    assert last.usage.prompt_tokens_details.cached_tokens == 32
    for choice in reply.choices:
        assert (
            "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == choice.index) == choice.text
        )


def test_a_stop_string_ends_a_beam_as_its_token_would(server):
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 12, "logprobs": 0, "length_penalty": 0}
    word = next(token for token in ids(server.complete(PROMPT, **fields).choices[0]) if token >= 258)
    stop = server.send("/detokenize", {"tokens": [word]})[2]["prompt"]
    by_text, by_id = (
        server.complete(PROMPT, **fields, **end).choices for end in ({"stop": stop}, {"stop_token_ids": [word]})
    )
    assert [(ids(choice), choice.text) for choice in by_text] == [(ids(choice), choice.text) for choice in by_id]
    assert by_text[0].stop_reason == stop


def test_beams_share_their_prompts_pages_until_the_client_leaves(server):
    before, made, address = counts(server), server.metric("generation_tokens_total"), urlsplit(server.url)
    body = json.dumps({"prompt": "x" * 1600, "n": 8, "use_beam_search": True, "max_tokens": 14000, "ignore_eos": True})
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: server.metric("generation_tokens_total") > made + 10)
        eventually(lambda: 104 <= PAGES * server.metric("kv_cache_usage_perc") < 200)  # The prompt has 100.
    eventually(lambda: (counts(server) - before).tolist() == [1600, 1, 0, 0, 1])
    assert server.metric("num_requests_running") == server.metric("kv_cache_usage_perc") == 0


def check_prompt_logprobs(entries, tokens, reference, top):
    assert entries[0] is None
    for entry, token, line in zip(entries[1:], tokens[1:], reference_logprobs(reference, tokens), strict=True):
        assert entry.keys() == set(map(str, [token, *line.topk(top).indices.tolist()]))
        for other, scored in entry.items():
            assert scored["logprob"] == pytest.approx(line[int(other)].item(), abs=1e-3)
            assert scored["rank"] == 1 + (line > line[int(other)]).sum()


def test_prompt_logprobs_on_both_routes_and_on_cache_hits(server, reference):
    tokens = encode(server, text := "A prompt that is longer than two pages.")
    for max_tokens in (1, 0):
        (choice,) = server.complete(text, max_tokens=max_tokens, prompt_logprobs=3, echo=True, logprobs=1).choices
        check_prompt_logprobs(choice.prompt_logprobs, tokens, reference, 3)
        assert max(map(len, choice.logprobs.top_logprobs[1:])) == 2
    assert choice.prompt_logprobs[2][str(tokens[2])]["decoded_token"] == "p"
    first = next(iter(server.complete(text, max_tokens=1, prompt_logprobs=0, stream=True)))
    check_prompt_logprobs(first.choices[0].prompt_logprobs, tokens, reference, 0)

    tokens = encode(server, f"user: {text}\nassistant:")
    check_prompt_logprobs(server.chat(text, max_tokens=1, prompt_logprobs=2).prompt_logprobs, tokens, reference, 2)


def test_usage_counts_each_chunks_token(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"n": 3, "max_tokens": 5, "ignore_eos": True, "logprobs": True}
    chunks = server.complete("Hi", stream=True, stream_options=options, **fields)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [*range(1, 16), 15]


def test_tokens_as_ids_keep_their_bytes_and_a_request_can_ask_for_text(server):
    first = encode(server, "é")[0]
    fields = {"logit_bias": {first: 100}, "max_tokens": 1, "logprobs": 2}
    for flag, name in [(None, f"token_id:{first}"), (False, "bytes:\\xc3")]:
        (entry,) = server.chat("Hi", return_tokens_as_token_ids=flag, **fields).choices[0].logprobs.content
        assert (entry.token, entry.bytes, len(entry.top_logprobs)) == (name, [0xC3], 2)


def test_a_final_message_is_continued(server):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    fields = {"max_tokens": 4, "temperature": 0}
    continued = server.chat(messages, continue_final_message=True, **fields).choices[0].message.content
    assert continued == server.complete("user: Hi\nassistant: Well, ", **fields).choices[0].text
    both = {"messages": messages, "continue_final_message": True, "add_generation_prompt": True}
    assert server.send("/v1/chat/completions", both)[2]["error"]["param"] == "continue_final_message"


def test_special_tokens_get_no_spaces_either_way(server):
    for spaces in (True, False):
        fields = {"ignore_eos": True, "skip_special_tokens": False, "spaces_between_special_tokens": spaces}
        assert server.complete("Hi", max_tokens=2, logit_bias={END: 100}, **fields).choices[0].text == "</s></s>"
