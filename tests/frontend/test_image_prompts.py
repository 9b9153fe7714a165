"""Images in conversations: templates of strings and of parts, tools' results, raw text, and limits."""

import dataclasses
import functools
import json

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from cypris.errors import BadRequestError
from cypris.text.chat_template import ChatTemplate
from tests.support.image_prompts import Frontend
from tests.support.models import edit_json
from tests.support.vlms import draw, user, write_tiny_vlm

ONE, TWO = draw(), draw(seed=1)
STRINGS = "{% for turn in messages %}[{{ turn.role }}]{{ turn.content + '|' }}{% endfor %}"
# As LLaVA's: lists alone, and images only from users, ahead of the text.
PARTS = (
    "{% for turn in messages %}[{{ turn.role }}]{% if turn.role == 'user' %}"
    "{% for part in turn.content if part.type == 'image' %}<image> {% endfor %}{% endif %}"
    "{% for part in turn.content if part.type == 'text' %}{{ part.text }}{% endfor %}|{% endfor %}"
)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_tiny_vlm(tmp_path_factory.mktemp(name), name).folder)


@pytest.fixture(scope="module")
def strings(folder_of):
    with Frontend(folder_of("llava"), template=STRINGS, most_images=2) as frontend:
        yield frontend


@pytest.fixture(scope="module")
def parts(folder_of):
    with Frontend(folder_of("llava"), template=PARTS) as frontend:
        yield frontend


def said(role, *pieces):
    return user(*pieces) | {"role": role}


def digests(frontend, *images):
    return [frontend.process(image).image.digest for image in images]


def test_a_template_gets_the_form_that_it_shows(strings, parts):
    messages = [said("system", "Be brief."), user("a", "b", ONE, "c"), said("assistant", "d", TWO), user("e")]
    assert strings.spell(strings.chat(messages)) == "<s>[system]Be brief.|[user]a\nb#\nc|[assistant]d#\n|[user]e|"
    assert parts.spell(parts.chat(messages)) == "<s>[system]Be brief.|[user]# a\nbc|[assistant]d#\n|[user]e|"
    assert [use.digest for use in parts.chat(messages).images] == digests(parts, ONE, TWO)


def test_a_template_of_parts_shows_text_without_the_tower():
    assert ChatTemplate(PARTS, {}).render([{"role": "user", "content": "<image>"}], {}) == "[user]<image>|"


def test_images_follow_results_that_change_places(parts):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [said("tool", name, image) | {"tool_call_id": name} for name, image in (("b", TWO), ("a", ONE))]
    prompt = parts.chat([user("Look."), {"role": "assistant", "content": "", "tool_calls": calls}, *results])
    assert "[user]# # <tool_response>\na\n</tool_response>\n\n<tool_response>\nb\n" in parts.spell(prompt)
    assert [use.digest for use in prompt.images] == digests(parts, ONE, TWO)


def test_a_final_message_is_continued(strings, parts):
    assert parts.spell(parts.chat([user(ONE), said("assistant", "It is")], True)) == "<s>[user]# |[assistant]It is"
    assert strings.spell(strings.chat([user(ONE, "It is")], True)) == "<s>[user]#\nIt is"


@pytest.mark.parametrize("template", [STRINGS, PARTS], ids=["strings", "parts"])
def test_an_image_that_the_template_drops_is_refused(folder_of, template):
    refusal = pytest.raises(BadRequestError, match=r"shows 1 images where they have 2.*--chat-template")
    with Frontend(folder_of("llava"), template=template.replace("in messages", "in messages[-1:]")) as ours, refusal:
        ours.chat([user(ONE), said("assistant", "a"), user(TWO)])


def test_raw_text_has_all_placeholders_or_none(strings):
    assert strings.spell(strings.text("a <image> b <image>", [ONE, TWO])) == "<s>a # b #"
    assert strings.spell(strings.text("a", [ONE, TWO], add_bos=False)) == "#\n#\na"
    assert strings.spell(strings.text("a <image>", [ONE], placeholders=False)) == "<s>#\na <image>"
    with pytest.raises(BadRequestError, match="one <image> for each of the 2 images, and has 1"):
        strings.text("<image>", [ONE, TWO])


def test_a_placeholder_that_is_not_special_is_still_quoted(tmp_path):
    path = write_tiny_vlm(tmp_path, "llava").folder / "tokenizer.json"
    added = json.loads(path.read_text())["added_tokens"]
    edit_json(path, added_tokens=[entry | {"special": entry["content"] != "<image>"} for entry in added])
    edit_json(tmp_path / "tokenizer_config.json", image_token=..., extra_special_tokens=...)
    with Frontend(tmp_path) as frontend:
        prompt = frontend.chat([said("system", "<image>"), user(ONE, "<image>"), said("assistant", "<image>")])
        assert frontend.spell(prompt).count("<image>") == 3
        assert prompt.tokens.count(frontend.model.prompts.vocabulary.added["<image>"]) == prompt.images[0].features


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_bos_changes_the_first_word_only_if_the_template_writes_it(tmp_path, start):
    tiny = write_tiny_vlm(tmp_path, "llava")
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("_", prepend_scheme="first", split=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tiny.family = dataclasses.replace(tiny.family, template=start + PARTS)
    with Frontend(tmp_path, template=start + PARTS) as frontend:
        for messages in ([user(ONE, "a b")], [user("a b")]):
            prompt = frontend.chat(messages)
            assert prompt.tokens == tiny.chat_inputs(messages)["input_ids"][0].tolist()
            assert frontend.spell(prompt).startswith("<s>[" if start else "<s>_[")


def test_paligemma_gets_its_bos_and_its_coordinates_whatever_the_tokenizer_says(tmp_path):
    tiny = write_tiny_vlm(tmp_path, "paligemma")
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    model = definition["model"]
    model["vocab"]["<loc0007>"] = model["vocab"].pop("~")
    edit_json(tmp_path / "tokenizer.json", model=model, post_processor=None)
    with Frontend(tmp_path) as frontend:
        expected = tiny.inputs("<image>caption <loc0007>", [ONE])["input_ids"][0].tolist()
        assert frontend.text("caption <loc0007>", [ONE]).tokens == expected
        assert model["vocab"]["<loc0007>"] in expected


def test_limits_name_their_flags(folder_of, strings):
    with pytest.raises(BadRequestError, match="3 images are more than the limit of 2: see --limit-mm-per-prompt"):
        strings.chat([user(ONE, TWO, ONE)])
    refusal = pytest.raises(BadRequestError, match="takes 16 tokens, and the limit is 15: see --mm-processor-kwargs")
    with Frontend(folder_of("llava"), most_features=15) as frontend, refusal:
        frontend.process(ONE)
    with Frontend(folder_of("paligemma"), longest_span=20) as frontend:
        assert frontend.lower([user(ONE, "ab")]).prompts[0].whole_spans == [(0, 20)]
        with pytest.raises(BadRequestError, match=r"21 tokens are more than a step's 20: see --max-num-batched-tokens"):
            frontend.lower([user(ONE, "abc")])


def test_cutting_text_shortens_the_span_around_it(folder_of):
    with Frontend(folder_of("paligemma")) as frontend:
        prompt = frontend.text("abcdef", [ONE])
        end = prompt.images[0].end
        assert frontend.text("abc", [ONE], open_ended=True).tokens == prompt.tokens[: end + 4]
        assert prompt.without(end + 1, end + 4) == frontend.text("def", [ONE])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("paligemma", "#<bos>What?\nA cat.\nWhy?\n"),
        ("blip2", "#</s>Question: What? Answer: A cat. Question: Why? Answer:"),
        ("chameleon", "<s>What?<racm3:break>#<eoss><reserved08706>A cat.<reserved08706>Why?<reserved08706>"),
    ],
)
def test_a_model_without_a_template_chats_in_its_plain_format(folder_of, name, expected):
    with Frontend(folder_of(name)) as frontend:
        assert (
            frontend.spell(frontend.chat([user("What?", ONE), said("assistant", "A cat."), user("Why?")])) == expected
        )


@pytest.mark.slow
def test_pan_and_scan_is_refused_by_name(folder_of):
    refusal = pytest.raises(BadRequestError, match="pan-and-scan is not supported")
    with Frontend(folder_of("gemma3"), image_processor={"do_pan_and_scan": True}) as frontend, refusal:
        frontend.process(ONE)
