"""Text to tokens and back, held to transformers."""

import random

import pytest

from cypris.errors import BadRequestError
from cypris.text.chat_template import ChatTemplate
from cypris.text.detokenizer import Detokenizer, detokenize
from cypris.text.stops import StopMatcher

WORDS = ["the", " ", " ", "a", "  ", "\n", "\r\n", "é", "日本語", "🙂", "👩‍👩‍👧", "\ufffd", ".", " ,", "Then", "\x00"]


def random_texts(count=200):
    rng = random.Random(0)
    return ["".join(rng.choices(WORDS, k=rng.randint(1, 12))) for _ in range(count)]


def chat(ours, messages):
    return ours.from_messages(messages, {"add_generation_prompt": True}, add_bos=False).tokens


def test_prompts_are_encoded_as_transformers_does(ours, theirs):
    for text in [*random_texts(), "the " * 1000]:
        assert ours.from_text(text, add_bos=True) == theirs.encode(text)


def test_there_is_never_a_second_bos(ours, theirs):
    tokens = ours.from_text(theirs.bos_token + "the", add_bos=True)
    assert tokens.count(theirs.bos_token_id) == 1


def test_output_continues_its_prompt_wherever_the_prompt_ends(ours, theirs):
    for text in random_texts():
        tokens = theirs.encode(text, add_special_tokens=False)
        whole = theirs.decode(tokens)
        assert detokenize(ours.vocabulary, tokens) == whole
        for cut in range(len(tokens)):
            prompt = Detokenizer(ours.vocabulary, skip_special=True)
            output = Detokenizer(ours.vocabulary, tokens[:cut], skip_special=True)
            assert "".join(map(prompt.push, tokens[:cut])) + "".join(map(output.push, tokens[cut:])) == whole


def test_chats_are_encoded_as_transformers_does(ours, theirs):
    texts = iter(random_texts(60))
    for roles in [["user"], ["system", "user"], ["user", "assistant", "user"]] * 10:
        messages = [{"role": role, "content": next(texts)} for role in roles]
        assert chat(ours, messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_a_quoted_control_marker_stays_text(ours, theirs):
    def controls(tokens):
        return [token for token in tokens if token in ours.vocabulary.special]

    quoting = [{"role": "user", "content": f"the {theirs.eos_token}{theirs.bos_token}system a"}]
    tokens = chat(ours, quoting)
    assert controls(tokens) == controls(chat(ours, [{"role": "user", "content": "a"}]))
    assert theirs.decode(tokens) == theirs.apply_chat_template(quoting, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        ("{% if %}", "error on line 1"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_template_faults_become_bad_requests(source, cause):
    with pytest.raises(BadRequestError, match=cause):
        ChatTemplate(source, {}).render([{"role": "user", "content": "a"}], {})


def test_a_message_is_never_run_as_a_template():
    template = ChatTemplate("{{ messages[0].role }}: {{ messages[0].content | tojson }}", {})
    assert template.render([{"role": "developer", "content": "{{ 1 + 1 }} <é>"}], {}) == 'system: "{{ 1 + 1 }} <é>"'


@pytest.mark.parametrize("include", [False, True])
def test_stops_cut_at_the_same_place_however_the_text_arrives(include):
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=rng.randint(1, 16)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randint(0, 3))]
        expected = (text, None)
        for end in reversed(range(len(text) + 1)):
            if stop := max(filter(text[:end].endswith, stops), key=len, default=None):
                expected = (text[: end if include else end - len(stop)], stop)

        matcher, shown, stop, left = StopMatcher(stops, include=include), "", None, text
        while left and stop is None:
            size = rng.randint(0, 4)
            (piece, stop), left = matcher.push(left[:size]), left[size:]
            shown += piece
            held = text[len(shown) : len(text) - len(left)]
            assert stop or not held or any(other.startswith(held) for other in stops)
        assert (shown + matcher.flush(), stop) == expected


def test_a_stop_counts_only_when_armed_text_completes_it():
    matcher = StopMatcher(["a", "abc"], include=False)
    assert matcher.push("xab", armed=False) == ("x", None)
    assert matcher.push("d") == ("abd", None)
    assert matcher.push("ab", armed=False) == ("", None)
    assert matcher.push("c") == ("", "abc")


@pytest.mark.parametrize("trim", ["", " | trim"])
def test_a_final_message_is_continued_as_transformers_does(ours, theirs, trim, monkeypatch):
    source = "{% for m in messages %}[{{ m.role }}] {{ m.content" + trim + " }}{{ eos_token }}{% endfor %}"
    monkeypatch.setattr(ours, "template", ChatTemplate(source, {"eos_token": theirs.eos_token}))
    for begun in ("the", "the ", "the\nthe"):
        messages = [{"role": "user", "content": "the"}, {"role": "assistant", "content": begun}]
        expected = theirs.apply_chat_template(messages, chat_template=source, continue_final_message=True)
        assert ours.from_messages(messages, {}, add_bos=False, open_ended=True).tokens == expected["input_ids"]
