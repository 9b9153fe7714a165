"""What SillyTavern sends and reads with the text completion types Aphrodite and vLLM.

The names, defaults and ranges are those of its public/scripts/textgen-settings.js, public/index.html and
src/constants.js at ba6f7b7, with the fields that later versions add.
"""

import json

_STAGES = """
    dry penalties no_repeat_ngram temperature top_nsigma top_p_top_k top_a min_p tfs eta_cutoff epsilon_cutoff
    typical_p quadratic xtc
"""
ORDER = _STAGES.split()

# Setting: its default, the ends of its control, and the fields that carry it where they are not named after it.
CONTROLS = {
    "temp": (0.7, (0, 5), "temperature"),
    "top_k": (40, (-1, 0, 200), ""),
    "top_p": (0.5, (0, 1), ""),
    "typical_p": (1, (0,), "typical_p typical"),
    "min_p": (0, (1,), ""),
    "top_a": (0, (1,), ""),
    "tfs": (1, (0,), ""),
    "epsilon_cutoff": (0, (0.01, 9), ""),
    "eta_cutoff": (0, (0.01, 20), ""),
    "nsigma": (0, (5,), "nsigma top_n_sigma"),
    "min_keep": (0, (50,), ""),
    "rep_pen": (1.2, (1, 3), "repetition_penalty"),
    "freq_pen": (0, (-2, 2), "frequency_penalty"),
    "presence_pen": (0, (-2, 2), "presence_penalty"),
    "no_repeat_ngram_size": (0, (1, 20), ""),
    "skew": (0, (-5, 5), ""),
    "min_length": (0, (2000,), "min_tokens"),
    "max_tokens_second": (0, (20,), ""),
    "smoothing_factor": (0, (10,), ""),
    "smoothing_curve": (1, (10,), ""),
    "xtc_threshold": (0.1, (0, 0.5), ""),
    "xtc_probability": (0, (1,), ""),
    "dry_multiplier": (0, (5,), ""),
    "dry_base": (1.75, (1, 4), ""),
    "dry_allowed_length": (2, (1, 20), ""),
    "dry_penalty_last_n": (0, (8192,), ""),
    "dry_sequence_breakers": (json.dumps(["\n", ":", '"', "*"]), ("", "a,b"), ""),
    "min_temp": (0, (5,), "dynatemp_min dynatemp_low"),
    "max_temp": (2, (0, 5), "dynatemp_max dynatemp_high"),
    "dynatemp_exponent": (1, (0.01, 10), ""),
    "mirostat_mode": (0, (1, 2), ""),
    "mirostat_tau": (5, (0, 20), ""),
    "mirostat_eta": (0.1, (0, 1), ""),
    "temperature_last": (True, (False,), ""),
    "add_bos_token": (True, (False,), ""),
    "ban_eos_token": (False, (True,), ""),
    "ignore_eos_token": (False, (True,), "ignore_eos"),
    "skip_special_tokens": (True, (False,), ""),
    "spaces_between_special_tokens": (True, (False,), ""),
    "n": (1, (3,), ""),
    "seed": (-1, (0, 2**53), "seed sampler_seed"),
    "stop": (["\nUser:"], ([],), "stop stopping_strings"),
    "banned_tokens": ([], ([5, 6],), "custom_token_bans"),
    "banned_strings": ([], (["a shiver", ""],), ""),
    "samplers_priorities": (ORDER, (ORDER[::-1],), "sampler_priority"),
}
# The settings under which the other controls of a block count.
SWITCHED_ON = {"smoothing_factor": 0.3, "xtc_probability": 0.5, "dry_multiplier": 0.8, "dynatemp": True}

# Its server forwards only these to vLLM.
VLLM_FIELDS = """
    model prompt stream max_tokens min_tokens n best_of seed stop logprobs logit_bias temperature top_p top_k min_p
    repetition_penalty frequency_penalty presence_penalty ignore_eos skip_special_tokens spaces_between_special_tokens
"""


def request_body(kind, model, prompt, *, stream=False, max_tokens=8, probabilities=False, dynatemp=False, **settings):
    assert settings.keys() <= CONTROLS.keys()
    body = {"model": model, "prompt": prompt, "stream": stream, "max_tokens": max_tokens, "max_new_tokens": max_tokens}
    for name, (default, _, fields) in CONTROLS.items():
        body |= dict.fromkeys(fields.split() or [name], settings.get(name, default))
    body |= {"api_type": kind, "api_server": "http://127.0.0.1:2242", "legacy_api": False, "truncation_length": 8192}
    body |= {"guided_grammar": "", "guided_json": {}, "early_stopping": False, "include_stop_str_in_output": False}
    body |= {"include_reasoning": True, "adaptive_target": -0.01, "adaptive_decay": 0.9}
    if dynatemp:
        low, high = body["dynatemp_min"], body["dynatemp_max"]
        body |= {"temperature": (low + high) / 2, "dynamic_temperature": True, "dynatemp_range": (high - low) / 2}
    else:
        body = {name: value for name, value in body.items() if not name.startswith("dynatemp")}
    if probabilities:
        body["logprobs"] = 5 if kind == "vllm" else 10
    if body["seed"] < 0:
        del body["seed"]
    if body["sampler_priority"] == ORDER:
        del body["sampler_priority"]
    if kind == "vllm":
        return {name: value for name, value in (body | {"best_of": body["n"]}).items() if name in VLLM_FIELDS.split()}
    return body


def generate(server, body):
    """The text and its swipes, and the text's tokens with their alternatives, as its page reads them."""
    headers = {"content-type": "application/json", "x-api-key": "key", "authorization": "Bearer key"}
    status, _, reply = server.send("/v1/completions", body, headers)
    assert status == 200, reply
    return _read_stream(reply) if body["stream"] else _read_whole(reply)


def _read_whole(reply):
    texts, logprobs = [choice["text"] for choice in reply["choices"]], reply["choices"][0]["logprobs"]
    if not logprobs:
        return texts, []
    starts = logprobs["text_offset"]
    pieces = [texts[0][start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    return texts, list(zip(pieces, logprobs["top_logprobs"], strict=True))


def _read_stream(events):
    *payloads, last = (event.removeprefix("data: ") for event in events.split("\n\n") if event)
    assert last == "[DONE]"
    texts, tokens = {}, []
    for chunk in map(json.loads, payloads):
        assert "error" not in chunk and "message" not in chunk, chunk
        choice = chunk["choices"][0]
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
        if choice["index"] == 0 and choice["logprobs"] and choice["logprobs"]["top_logprobs"]:
            tokens.append((choice["text"], choice["logprobs"]["top_logprobs"][0]))
    return [texts[index] for index in range(len(texts))], tokens
