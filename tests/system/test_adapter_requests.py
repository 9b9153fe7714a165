"""Requests for adapters through real processes and clients, against peft."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import anthropic
import openai
import pytest
import transformers

from cypris import LLM, BeamSearchParams, LoRARequest, PromptAdapterRequest, SamplingParams
from tests.support.adapters import greedy_tokens, write_lora, write_lora_with_tokens, write_soft_prompt
from tests.support.server import CYPRIS, two_frontends

pytestmark = pytest.mark.slow

PROMPT, COUNT = [0, 50, 60, 70, 80], 6
HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": COUNT, "ignore_eos": True}
SMALL = ("--max-model-len", "256", "--dtype", "float32")
OURS = {"x-api-key": "ours"}


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    models = {
        "base": transformers.AutoModelForCausalLM.from_pretrained(tiny),
        "a": write_lora(folder / "a", tiny),
        "b": write_lora(folder / "b", tiny, seed=5),
        "own": write_lora_with_tokens(folder / "own", tiny),
        "soft": write_soft_prompt(folder / "soft", tiny),
    }
    (folder / "own" / "generation_config.json").write_text('{"top_k": 1}')
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "own")
    chat = tokenizer.apply_chat_template(HI)["input_ids"]
    says = {name: greedy_tokens(model, PROMPT, COUNT) for name, model in models.items()}
    assert len(set(map(tuple, says.values()))) == len(says)
    flags = ("--lora-modules", f"a={folder}/a", f"own={folder}/own", "--prompt-adapters", f"soft={folder}/soft")
    reply = greedy_tokens(models["own"], chat, COUNT)
    return SimpleNamespace(folder=folder, says=says, tokenizer=tokenizer, chat=chat, reply=reply, flags=flags)


def test_real_clients_on_two_frontends(tiny, made, tmp_path):
    with two_frontends(tiny, tmp_path, *SMALL, *made.flags) as (one, two):
        for server in (one, two):
            client = server.client.with_options(api_key="ours")
            assert {card.id: card.parent for card in client.models.list()} == {"tiny": None} | dict.fromkeys(
                ("a", "own", "soft"), "tiny"
            )
            for name in ("a", "own", "soft"):
                fields = GREEDY | {"logprobs": 0, "echo": True, "return_tokens_as_token_ids": True}
                reply = client.completions.create(model=name, prompt=PROMPT, extra_body=fields)
                assert reply.choices[0].logprobs.tokens == [f"token_id:{token}" for token in PROMPT + made.says[name]]
                assert (reply.model, reply.usage.prompt_tokens) == (name, len(PROMPT))

        expected = made.tokenizer.decode(made.reply, skip_special_tokens=True)
        chunks = client.chat.completions.create(model="own", messages=HI, stream=True, extra_body=GREEDY)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
        shared = {"temperature": 0, "ignore_eos": True}
        response = client.responses.create(model="own", input="Hi", max_output_tokens=COUNT, extra_body=shared)
        assert (response.model, response.output_text) == ("own", expected)
        with anthropic.Anthropic(base_url=one.url, api_key="ours", max_retries=0) as theirs:
            message = theirs.messages.create(model="own", messages=HI, max_tokens=COUNT, extra_body=shared)
            assert (message.model, message.content[0].text) == ("own", expected)
            assert theirs.messages.count_tokens(model="own", messages=HI).input_tokens == len(made.chat)
        assert client.responses.create(model="gpt-5", input="Hi", max_output_tokens=COUNT).model == "tiny"
        with pytest.raises(openai.NotFoundError):
            client.responses.create(model="gone", input="Hi")

        fields = {"guided_choice": ["yes", "no"], "logprobs": True}
        (choice,) = client.chat.completions.create(model="own", messages=HI, extra_body=fields).choices
        assert (choice.message.content in ("yes", "no"), choice.finish_reason) == (True, "stop")
        assert choice.logprobs.content[-1].token in ("<|done|>", "</s>")

        story = {"prompt": "Once " * 20, "temperature": 0, "ignore_eos": True}
        whole = client.completions.create(model="soft", prompt="", max_tokens=999, extra_body=story)
        assert whole.usage.total_tokens == client.models.retrieve("soft").max_model_len == 250
        again = client.completions.create(model="soft", prompt="", max_tokens=COUNT, extra_body=story)
        assert again.usage.prompt_tokens_details.cached_tokens < again.usage.prompt_tokens
        assert one.send("/api/v1/config/soft_prompt", {"value": "soft"}, OURS, "PUT")[0] == 200
        for key, is_chosen in (("ours", True), ("theirs", False)):
            (result,) = two.send("/api/v1/generate", story | {"max_length": COUNT}, {"x-api-key": key})[2]["results"]
            assert (result["text"] == again.choices[0].text) == is_chosen


def test_llm_loads_adapters_as_calls_name_them(tiny, made, tmp_path):
    def lora(name, folder, number=1, **options):
        return LoRARequest(name, number, made.folder / folder, **options)

    def says(*loras, soft=None):
        prompts = [PROMPT] * len(loras)
        results = llm.generate(prompts, params, lora_request=loras, prompt_adapter_request=soft, use_tqdm=False)
        names = {tuple(tokens): name for name, tokens in made.says.items()}
        return [names.get(tuple(result.outputs[0].token_ids)) for result in results]

    params, soft = SamplingParams(**GREEDY), PromptAdapterRequest("soft", 1, made.folder / "soft", 6)
    options = {"lora_modules": {"first": made.folder / "b"}, "enable_prompt_adapter": True, "max_cpu_loras": 4}
    with LLM(tiny, device="cpu", dtype="float32", max_model_len=256, max_loras=2, **options) as llm:
        assert says(lora("x", "a"), None, lora("x", "b"), LoRARequest("first", 9)) == ["a", "base", "b", "b"]
        assert says(lora("x", "own"), None, soft=[None, soft]) == ["own", "soft"]
        assert [says(lora(f"n{number}", "ab"[number % 2]))[0] for number in range(4)] == list("abab")

        for folder, number, inplace, expected in ("a", 1, 0, "a"), ("b", 1, 0, "a"), ("b", 2, 0, "b"), ("a", 2, 1, "a"):
            shutil.copytree(made.folder / folder, tmp_path, dirs_exist_ok=True)
            assert says(lora("trained", tmp_path, number, load_inplace=inplace)) == [expected]

        own = lora("own", "own")
        (result,) = llm.chat(HI, params, lora_request=own)
        assert (result.prompt_token_ids, result.outputs[0].token_ids) == (made.chat, made.reply)
        assert llm.chat(HI, lora_request=own)[0].outputs[0].token_ids[:COUNT] == made.reply  # By its own top_k.
        assert len(llm.chat(HI, params, lora_request=own, chat_template="{{ '<|calc|>' }}")[0].prompt_token_ids) == 1
        (search,) = llm.beam_search([made.chat], BeamSearchParams(2, 3), lora_request=own)
        assert search.sequences[0].text.startswith(result.prompt) and result.prompt.startswith("<|turn|>")
        assert len(llm.get_tokenizer(own)) == len(made.tokenizer) > len(llm.get_tokenizer())

        for fault, loras, soft_prompt in [
            ("absent", [lora("x", "absent")], None),
            ("needs a path", [LoRARequest("x", 1)], None),
            ("it can take one", [own], soft),
            ("has 6 virtual tokens, not 7", [None], PromptAdapterRequest("soft", 1, made.folder / "soft", 7)),
            ("max-cpu-loras", [lora(name, "a") for name in "klmn"], None),
        ]:
            with pytest.raises(ValueError, match=fault):
                says(*loras, soft=soft_prompt)
        assert says(lora("x", "a")) == ["a"]


def test_a_batch_line_names_its_adapter(tiny, made, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = GREEDY | {"prompt": PROMPT, "logprobs": 0, "return_tokens_as_token_ids": True}
    names = ("own", "soft", "b")
    lines = [{"custom_id": name, "url": "/v1/completions", "body": body | {"model": name}} for name in names]
    source.write_text("\n".join(map(json.dumps, lines)))
    command = [*CYPRIS, "run-batch", tiny, "-i", source, "-o", target, "--device", "cpu", *SMALL]
    subprocess.run([*command, *made.flags], check=True)
    *served, unknown = [json.loads(line)["response"] for line in target.read_text().splitlines()]
    for name, response in zip(names[:2], served, strict=True):
        tokens = response["body"]["choices"][0]["logprobs"]["tokens"]
        assert (response["body"]["model"], tokens) == (name, [f"token_id:{token}" for token in made.says[name]])
    assert unknown["status_code"] == 404
    moved = subprocess.run([*command, "--lora-modules", f"own={made.folder}/a"], capture_output=True, text=True)
    assert (moved.returncode, "--overwrite" in moved.stderr) == (1, True)
