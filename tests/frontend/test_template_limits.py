"""A chat template that runs away fails its own request only."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from cypris.errors import BadRequestError
from cypris.text.chat_template import ChatTemplate

RUNAWAYS = {
    "loop": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "power": "{{ 9 ** (9 ** (messages | length * 9)) }}",
    "string": "{{ messages[0].content * 10 ** 10 }}",
    "padding": "{{ messages[0].content | center(10 ** 10) }}",
    "output": "{% for a in range(99999) %}{{ messages[0].content * 999 }}{% endfor %}",
    "recursion": "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    "surrogate": "{{ '\\ud800' }}",
}
SOURCE = "".join(f"{{% if messages[0].content == '{name}' %}}{code}{{% endif %}}" for name, code in RUNAWAYS.items())


def say(template, content):
    return template.render([{"role": "user", "content": content}], {})


@pytest.fixture(scope="module")
def template():
    return ChatTemplate(SOURCE + "<{{ messages[0].content }}>", {})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("string", "1024 MiB of memory"),
        ("padding", "1024 MiB of memory"),
        ("output", "more than the limit of 4194304"),
        ("recursion", "recursion"),
        ("surrogate", "surrogates not allowed"),
    ],
)
def test_a_limit_is_named_and_the_next_request_is_served(template, name, cause):
    with pytest.raises(BadRequestError, match=cause):
        say(template, name)
    assert say(template, "é\n\U0001f600") == "<é\n\U0001f600>"


def test_others_are_served_while_templates_run_into_the_time_limit(template):
    with ThreadPoolExecutor() as pool:
        stuck = [pool.submit(say, template, name) for name in ("loop", "power")]
        time.sleep(0.3)
        assert say(template, "a") == "<a>" and not any(each.done() for each in stuck)
        assert all("time limit" in str(each.exception()) for each in stuck)
        assert list(pool.map(say, [template] * 20, map(str, range(20)))) == [f"<{n}>" for n in range(20)]


def test_a_process_is_replaced_when_killed_and_ends_with_its_template():
    others = set(psutil.Process().children())
    template = ChatTemplate("{{ messages[0].content }}", {})
    assert say(template, "a") == "a"
    (first,) = set(psutil.Process().children()) - others
    first.kill()
    first.wait(5)
    assert say(template, "b") == "b"
    del template
    assert set(psutil.Process().children()) <= others


def test_nothing_of_a_template_runs_when_it_is_loaded():
    assert ChatTemplate("{{ 9 ** (9 ** 9) }}", {}).usable
    nine = "([" + "[], " * 9 + "] | length)"
    assert ChatTemplate(f"{{% autoescape {nine} ** ({nine} ** {nine}) %}}{{% endautoescape %}}", {}).usable
    assert not ChatTemplate("{{ " + "(" * 5000 + " }}", {}).usable


def test_an_unknown_filter_is_reported_at_once_unless_a_condition_guards_it(caplog):
    assert not ChatTemplate("\n{{ messages | shout }}", {}).usable
    assert "line 2: No filter named 'shout'" in caplog.text
    assert not ChatTemplate("{{ 1 is loud }}", {}).usable
    assert ChatTemplate("{% if tools %}{{ tools | shout }}{% endif %}", {}).usable
