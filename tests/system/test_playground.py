"""The page at /, in headless Chromium, as a proxy would serve it under a root path."""

import json
import math
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from tokenizers import Tokenizer

from tests.support.adapters import write_soft_prompt
from tests.support.models import VOCAB, edit_json, write_tiny_model
from tests.support.scripted import TEMPLATE, saying
from tests.support.server import Server, eventually

pytestmark = pytest.mark.clients

KEY = "sésame"
AUTHORIZED = {"x-api-key": KEY.encode()}
MARKUP = "<img/src/onerror=alert(1)><script>alert(2)</script></span>&amp;"  # The last token, and a model's name.
SHAPE = {"stream", "stream_options", "return_tokens_as_token_ids"}
SEEDED = {"seed": 3, "max_tokens": 24}
ENDLESS = {"min_tokens": 30000, "max_tokens": 30000}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_tiny_model(folder := tmp_path_factory.mktemp("page"), vocab_size=VOCAB + 1, max_position_embeddings=32768)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([MARKUP])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "generation_config.json", do_sample=True, top_p=0.95)
    return folder


@pytest.fixture(scope="module")
def server(model):
    flags = ("--api-keys", KEY, "--root-path", "/llm", "--served-model-name", "tiny", "--return-tokens-as-token-ids")
    with Server("run", model, *flags) as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    assert program, "install Chromium: apt-get install chromium-headless-shell"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Any dialog, script error, breach of the content policy or request outside the root path fails the test."""
    faults = []

    def open_page(server, key=KEY, **device):
        def forward(route):
            if not route.request.url.startswith(f"{server.url}/llm/"):
                faults.append(route.request.url)
                return route.abort()
            return route.continue_(url=route.request.url.replace("/llm/", "/", 1))

        page = browser.new_page(**device)
        page.route("**/*", forward)
        page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.goto(f"{server.url}/llm/")
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.locator("#input")).to_be_focused()
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not faults


def set_controls(page, **values):
    if not page.locator("#more").is_visible():
        page.get_by_text("More samplers").click()
    for field, value in values.items():
        page.locator(f"#{field}").fill(value if isinstance(value, str) else json.dumps(value))


def send(page, text, wait=True):
    """Returns the request's body."""
    page.locator("#input").fill(text)
    with page.expect_request("**/completions") as request:
        page.keyboard.press("Enter")
    if wait:
        expect(page.locator("#send")).to_be_visible()
    return request.value.post_data_json


def outputs(page):
    return page.locator(".output").all_text_contents()


def test_the_files_are_public_and_the_model_is_not(server, visit):
    status, headers, text = server.send("/")
    assert (status, "default-src 'none'" in headers["content-security-policy"], "tiny" in text) == (200, True, False)
    assert server.send("/playground/model")[0] == server.send("/playground/routes.py")[0] == 401
    page = visit(server, key=None)
    expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    page.keyboard.type(f"{KEY}\n")
    expect(page.locator("#model-name")).to_have_text("tiny")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_chat_shows_what_the_api_says_and_sends_only_what_was_touched(server, visit):
    page = visit(server)
    assert [page.locator(f"#{name}").get_attribute("placeholder") for name in ("temperature", "top_p")] == [
        "0.7",
        "0.95",
    ]
    set_controls(page, system="Be brief.", **SEEDED)
    page.get_by_label("Min-p slider").press("ArrowRight")
    send(page, "Hello")
    body = send(page, "Again")
    assert set(body) == {"messages", "logprobs", "top_logprobs", "min_p", *SEEDED, *SHAPE}
    assert [turn["content"] for turn in body["messages"]] == ["Be brief.", "Hello", outputs(page)[0], "Again"]
    reply = server.send("/v1/chat/completions", body | {"stream": False, "stream_options": None}, AUTHORIZED)[2]
    assert outputs(page)[1] == reply["choices"][0]["message"]["content"]
    count = reply["usage"]["completion_tokens"]
    expect(page.locator("#stats")).to_have_text(re.compile(rf"tokens/s\d+ ms to first token{count} tokens$"))

    with page.expect_request("**/completions") as retried:
        page.get_by_text("Retry").click()
    assert retried.value.post_data_json == body
    page.get_by_text("Clear").click()
    page.get_by_text("Reset").click()
    page.get_by_label("Token probabilities").uncheck()
    assert set(send(page, "Hi", wait=False)) == {"messages", *SHAPE}
    assert len(outputs(page)) == 1


def test_the_server_honours_every_control(server, visit):
    page = visit(server)
    order = "dry penalties no_repeat_ngram temperature top_nsigma top_p_top_k top_a min_p tfs eta_cutoff"
    lists = {"custom_token_bans": [5], "allowed_token_ids": list(range(2, VOCAB)), "logit_bias": {7: 1}}
    texts = {"stop": "a\\nb\nc", "banned_strings": "d", "dry_sequence_breakers": "e"}
    set_controls(page, **lists, **texts, sampler_priority=f"{order} epsilon_cutoff typical_p quadratic xtc")
    set_controls(page, **SEEDED, min_tokens=2, dry_range=9)
    for slider in page.get_by_role("slider").all():
        slider.press("End")
        slider.press("ArrowLeft")
    for box in page.locator("#samplers").get_by_role("checkbox").all():
        box.check()
    with page.expect_response("**/completions") as response:
        body = send(page, "Hello")
    assert set(body) > set(page.locator("#samplers [id]:not(div)").evaluate_all("all => all.map(each => each.id)"))
    assert (body["stop"], response.value.status) == (["a\nb", "c"], 200)
    assert "x-cypris-ignored-fields" not in response.value.headers
    expect(page.get_by_role("alert")).to_be_hidden()


def test_alternatives_show_on_hover_and_by_keyboard_and_characters_stay_whole(server, visit):
    page = visit(server)
    halves = server.send("/v1/tokenize", {"prompt": "é"}, AUTHORIZED)[2]["tokens"]
    page.get_by_text("Completion", exact=True).click()
    set_controls(page, seed=1, max_tokens=30, temperature=3, allowed_token_ids=halves)
    body = send(page, "Caf") | {"stream": False, "stream_options": None}
    choice = server.send("/v1/completions", body, AUTHORIZED)[2]["choices"][0]
    assert (outputs(page), "é" in choice["text"]) == ([choice["text"]], True)
    card = page.get_by_role("tooltip")
    page.locator(".token", has_text="é").first.hover()
    expect(card.locator(".chosen code").last).to_have_text("\\xa9")

    set_controls(page, temperature=0, allowed_token_ids=list(range(258, VOCAB)))  # Whole words.
    page.get_by_text("Clear").click()
    body = send(page, "Caf") | {"stream": False, "stream_options": None}
    scores = server.send("/v1/completions", body, AUTHORIZED)[2]["choices"][0]["logprobs"]
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("ArrowRight")
    p = math.exp(scores["token_logprobs"][1])
    assert card.locator(".chosen").text_content() == f"{scores['tokens'][1].replace(' ', '·')}{p:.1%}"
    assert card.locator("li").count() == len(scores["top_logprobs"][1])
    assert page.locator(":focus").get_attribute("style") == f"--p: {p:.3f};"
    page.keyboard.press("Escape")
    expect(card).to_be_hidden()


def test_stop_ends_the_request_and_keeps_the_text(server, visit):
    page = visit(server)
    set_controls(page, **ENDLESS)
    send(page, "Hello", wait=False)
    expect(page.locator("#stats")).to_have_text(re.compile(r"^[\d.]+ tokens/s"))
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("article")).to_have_attribute("data-ending", "Stopped")
    eventually(lambda: server.metric("num_requests_running") == 0)
    assert (outputs(page) != [""], page.get_by_role("alert").is_visible()) == (True, False)


@pytest.mark.parametrize(
    ("controls", "words"), [({"top_p": 7}, "top_p: expected"), ({"logit_bias": MARKUP}, "Logit bias: Unexpected")]
)
def test_an_error_is_shown_in_words_and_the_message_is_given_back(server, visit, controls, words):
    page = visit(server)
    set_controls(page, **controls)
    page.locator("#input").fill("Hello")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text(words)
    assert (page.locator("#input").input_value(), outputs(page)) == ("Hello", [])


def test_on_a_dark_phone_all_fits_and_a_tap_shows_alternatives(server, visit):
    page = visit(server, viewport={"width": 340, "height": 640}, is_mobile=True, has_touch=True, color_scheme="dark")
    page.get_by_text("Settings").tap()
    set_controls(page, max_tokens=8, logit_bias={VOCAB: 100})
    page.get_by_text("Settings").tap()
    send(page, "a" * 200)
    page.locator(".token").nth(3).tap()
    expect(page.get_by_role("tooltip")).to_be_in_viewport(ratio=1)
    for part in ("html", "#scroller"):
        assert page.locator(part).evaluate("part => part.scrollWidth") == 340
    assert page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor") == "rgb(20, 24, 23)"


def test_thinking_is_shown_apart_and_not_sent_back(model, visit):
    with Server("run", model, "--chat-template", TEMPLATE) as server:
        page, fields = visit(server, key=None), saying(server, "<think>Hm, so.</think>Yes.")
        page.route("**/completions", lambda route: route.fallback(post_data=route.request.post_data_json | fields))
        send(page, "Hello")
        expect(page.locator(".thinking")).to_have_text("Hm, so.")
        assert outputs(page) == ["Yes."]
        assert send(page, "Again")["messages"][1] == {"role": "assistant", "content": "Yes."}


def test_without_a_template_it_completes_and_markup_stays_text_and_a_lost_server_is_named(model, visit, tmp_path):
    edit_json(shutil.copytree(model, tmp_path / "base") / "tokenizer_config.json", chat_template=...)
    with Server("run", tmp_path / "base", "--served-model-name", MARKUP, "--max-logprobs", 2) as server:
        page = visit(server, key=None)
        expect(page.get_by_label("Completion", exact=True)).to_be_checked()
        expect(page.locator("#model-name")).to_have_text(MARKUP)
        set_controls(page, max_tokens=2, logit_bias={VOCAB: 100})
        send(page, MARKUP)
        page.locator(".token").first.hover()
        expect(page.locator(".chosen code")).to_have_text(MARKUP)
        page.get_by_label("Token probabilities").uncheck()
        send(page, MARKUP)
        assert page.locator("article").all_text_contents() == [MARKUP * 3] * 2
        assert page.locator("img, script").count() == 2  # The page's own.

        set_controls(page, **ENDLESS, logit_bias="")
        send(page, "Hello", wait=False)
        expect(page.locator(".output").last).not_to_be_empty()
    expect(page.get_by_role("alert")).to_have_text(re.compile("shutting down|engine has stopped"))
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")


def test_an_adapter_can_be_chosen_while_it_is_loaded(tiny, tmp_path, visit):
    write_soft_prompt(tmp_path, tiny)
    flags = ("--api-keys", KEY, "--admin-key", "admin", "--root-path", "/llm", "--max-model-len", "106")
    with Server("run", tiny, *flags, "--prompt-adapters", f"soft={tmp_path}") as server:
        page = visit(server)
        choice = page.get_by_label("Model or adapter")
        assert "model" not in send(page, "Hi")
        page.get_by_text("Clear").click()
        choice.select_option("soft")
        expect(page.locator("#model-context")).to_have_text("100 tokens of context")
        assert send(page, "Hi")["model"] == "soft"
        expect(page.get_by_role("alert")).to_be_hidden()
        unload = "/v1/soft_prompt/unload?soft_prompt_name=soft"
        assert server.send(unload, headers={"x-api-key": "admin"}, method="DELETE")[0] == 200
        send(page, "Again")
        expect(page.get_by_role("alert")).to_contain_text("'soft' is not served here")
