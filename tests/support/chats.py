"""A frontend's side of a chat, for any template, with no engine: the test plays the model."""

import contextlib
import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from cypris.calls.pieces import gather
from cypris.generation.choice import Choice
from cypris.generation.parsed_choice import ParsedChoice
from cypris.openai.intake import read_fields
from cypris.openai.requests import chat_request
from cypris.openai.schema import ChatBody
from cypris.served_model import ServedModel
from cypris.text.detokenizer import detokenize
from cypris_proto.description import TextInterface, TokenizerFiles
from cypris_proto.engine_messages import Output, TokenRequest, Welcome
from cypris_proto.grammars import compile_grammar, fault_of, grammar_vocabulary
from cypris_proto.spelling import control_tokens
from cypris_workers.random_checkpoint.tokenizer import CONTROL_TOKENS, make_tokens

END = 1
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
DEEPSEEK = {
    name: f"<\uff5ctool▁{name.replace('_', '▁')}\uff5c>"
    for name in ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
}
MARKERS = [
    *"<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> <|python_tag|>".split(),  # noqa: SIM905
    *(f"[{name}]" for name in ("TOOL_CALLS", "ARGS", "CALL_ID", "THINK", "/THINK")),
    *(f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call")),
    *DEEPSEEK.values(),
]

ASK = [{"role": "user", "content": "Plan my day."}]
PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 24, "description": "Its name."},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
        "hours": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 23}, "maxItems": 2},
    },
    "required": ["city"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "The forecast.", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "weather_clock"}}
TOOLS = [WEATHER, CLOCK]
CALLS = [
    ("weather", {"city": 'Zü"rich\\ {12}\n<b>', "days": 3, "metric": True, "hours": [6, 18]}),
    ("weather", {"city": "12"}),
    ("weather_clock", {}),
]


def called(calls, **fields):
    """An assistant's turn, and its results."""
    listed = [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"} for call in listed]
    return [{"role": "assistant", "content": None, "tool_calls": listed, **fields}, *results]


def calls_of(reply):
    assert all(call.finished for call in reply.calls)
    return [(call.name, json.loads(call.arguments)) for call in reply.calls]


class Chat(contextlib.AbstractContextManager):
    def __init__(self, template, markers="special", **files):
        """The formats' markers are "special" tokens, "added" ones, or "spelled" in bytes."""
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(make_tokens(258))}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        tokenizer.add_special_tokens(CONTROL_TOKENS + MARKERS * (markers == "special"))
        tokenizer.add_tokens(MARKERS * (markers == "added"))
        files = TokenizerFiles(tokenizer.to_str().encode(), SPECIAL_TOKENS, None, template, **files)
        text = TextInterface(tokenizer.get_vocab_size(), files, [END], {})
        self.model = ServedModel(Welcome(["m"], "m", text, max_model_len=2**20, max_logprobs=5, seed=0))
        spellings = [self.model.prompts.vocabulary[token] for token in range(text.vocab_size)]
        self._vocabulary = grammar_vocabulary(spellings, control_tokens(text))

    def __exit__(self, *_):
        self.model.prompts.template.close()
        self.model.grammars.close()

    def request(self, messages=ASK, **fields):
        body, _ = read_fields(json.dumps({"messages": messages} | fields).encode(), ChatBody)
        return chat_request(body, self.model)

    def prompt(self, messages=ASK, **fields):
        return self.decode(self.request(messages, **fields).prompts[0].tokens)

    def encode(self, text):
        return self.model.prompts.from_text(text, add_bos=False)

    def decode(self, tokens):
        return detokenize(self.model.prompts.vocabulary, tokens)

    def say(self, request, output, finish="stop"):
        """The reply and its choice, if the model writes this text, or these tokens."""
        tokens = (self.encode(output) if isinstance(output, str) else output) + [END] * (finish == "stop")
        spec, deltas = TokenRequest(0, request.prompts[0].tokens, 1, 1, request.sampling, [END], ""), []
        choice = (ParsedChoice if request.layout else Choice)(0, spec, request, self.model)
        choice.take(Output(0, tokens, 0, finish), deltas)
        return gather(piece for delta in deltas for piece in delta.pieces), choice

    def accepts(self, request, text):
        matcher, tokens = self._matcher(request), self.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def sample(self, request, rng):
        """Tokens that the grammar allows. Those that close something are likelier, so that it comes to an end."""
        matcher, tokens, closing, size = self._matcher(request), [], [], self.model.prompts.vocab_size
        spellings = [self.model.prompts.vocabulary[token] for token in range(size)]
        weights = np.array([40.0 if len(one) > 1 or one in b'"}]\n<{' else 1.0 for one in spellings])
        while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < 0.3)):
            allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:size]
            if matcher.is_accepting() and not allowed.any():
                break
            assert allowed.any() and len(tokens) < 5000
            (token,) = rng.choices(range(size), (weights * allowed).tolist())
            if not closing and rng.random() < 0.1:
                closing = self.encode(rng.choice(["\n</parameter>\n", "</think>"]))
            token, closing = (closing[0], closing[1:]) if closing and allowed[closing[0]] else (token, [])
            assert matcher.consume_token(token)
            tokens.append(token)
        return tokens

    def _matcher(self, request):
        matcher = compile_grammar(self._vocabulary, request.sampling.grammar.definition)
        assert fault_of(matcher) is None
        return matcher


def check_history(chat):
    """What holds for any template: all of an agent's history is shown, in order, and a tool loop extends its prompt."""
    system = {"role": "system", "content": "Be brief."}
    history = [
        system,
        *ASK,
        *called([("weather", {"city": "Bern"}), CALLS[2]]),
        {"role": "developer", "content": "Mind the time."},
    ]
    before = chat.prompt(history, tools=TOOLS)
    history += called([("weather", {"city": "Oslo"})])
    history[-1]["content"] = "Snow."
    after = chat.prompt(history, tools=TOOLS)
    assert "The forecast." in after and "Be brief." in after
    places = [after.index(part) for part in ("Plan my", "Bern", "of call_0", "of call_1", "Mind the", "Oslo", "Snow.")]
    assert places == sorted(places)
    assert after.startswith(before[: before.index("Mind the time.")])
    history += [{"role": "user", "content": "Stop!"}, {"role": "system", "content": "Last words."}]
    assert "Last words." in chat.prompt(history, tools=TOOLS).partition("Stop!")[2]
