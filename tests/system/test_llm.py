"""The `LLM` class, on a real engine, with transformers as the oracle."""

import asyncio
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import transformers

import cypris
from cypris import LLM, BeamSearchParams, EngineError, SamplingParams
from cypris.generation.request import MOST_CHOICES
from tests.support.models import VOCAB, reference_logprobs
from tests.support.server import ENDLESS, Service, assert_nothing_is_left, eventually, fault, is_alive

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]
ROWS = 64


def host_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return handlers, logging.root.handlers[:], logging.getLogger("cypris").level, sys.stdout, sys.stderr


def descendants():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module")
def llm(tiny):
    state, others = host_state(), descendants()
    with LLM(tiny, device="cpu", dtype=torch.float32, max_num_seqs=ROWS, enable_chunked_prefill=True) as started:
        assert host_state() == state
        yield started
        tree = descendants() - others
    assert tree and not any(map(is_alive, tree))
    with pytest.raises(EngineError, match="closed"):
        started.generate("a")


@pytest.fixture(scope="module")
def reference(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny).eval()


def output_tokens(results):
    return [result.outputs[0].token_ids for result in results]


def test_every_form_of_prompt_gives_transformers_tokens(llm, reference):
    tokens = llm.get_tokenizer().encode("né 🙂")
    expected = reference.generate(torch.tensor([tokens]), max_new_tokens=6, eos_token_id=None)[0, len(tokens) :]
    forms = ["né 🙂", {"prompt": "né 🙂"}, {"prompt_token_ids": tokens}, tokens, np.array(tokens)]
    results = [*llm.generate(iter(forms), GREEDY), *(llm.generate(form, GREEDY)[0] for form in forms)]
    results += llm.generate(prompt_token_ids=torch.tensor([tokens, tokens]), sampling_params=GREEDY)
    assert output_tokens(results) == [expected.tolist()] * 12
    assert [result.prompt for result in results[:3]] == ["né 🙂", "né 🙂", None]
    assert all(result.prompt_token_ids == tokens for result in results)
    output = results[0].outputs[0]
    assert output.text == llm.get_tokenizer().decode(expected, skip_special_tokens=True)
    assert (output.finish_reason, output.logprobs, results[0].prompt_logprobs) == ("length", None, None)
    assert llm.generate([]) == llm.chat([]) == []


def test_logprobs_are_transformers(llm, reference):
    params = SamplingParams(n=2, seed=1, max_tokens=4, ignore_eos=True, logprobs=2, prompt_logprobs=1)
    (result,) = llm.generate("Some text", params)
    assert [output.index for output in result.outputs] == [0, 1]
    assert result.prompt_logprobs[0] is None
    for output in result.outputs:
        tokens = result.prompt_token_ids + output.token_ids
        expected = reference_logprobs(reference, tokens)
        for token, entries, line in zip(
            tokens[1:], result.prompt_logprobs[1:] + output.logprobs, expected, strict=True
        ):
            assert next(iter(entries)) == token and int(line.argmax()) in entries
            for other, entry in entries.items():
                assert entry.logprob == pytest.approx(float(line[other]), abs=1e-3)
                assert entry.rank == 1 + int((line > line[other]).sum())
        total = sum(float(line[token]) for token, line in zip(output.token_ids, expected[-4:], strict=True))
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-2)


def test_beams_are_transformers(llm, reference):
    prompt = [5, 60, 70, 80]
    expected = reference.generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=5, eos_token_id=None
    )
    (result,) = llm.beam_search([{"prompt_token_ids": prompt}], BeamSearchParams(3, 5, ignore_eos=True))
    assert [sequence.tokens for sequence in result.sequences] == expected.tolist()


def test_each_prompt_has_its_own_settings(llm):
    (token,) = llm.get_tokenizer().encode("x")
    forced = {"logit_bias": {np.int64(token): np.float32(100)}}
    params = [
        SamplingParams(**forced),
        SamplingParams(**forced, max_tokens=None, stop="x" * 20),
        SamplingParams(**forced, stop_token_ids={token}),
        SamplingParams(allowed_token_ids=[token], max_tokens=2, detokenize=False),
    ]
    outputs = [result.outputs[0] for result in llm.generate(["a"] * 4, params)]
    assert [(output.text, len(output.token_ids), output.stop_reason) for output in outputs] == [
        ("x" * 16, 16, None),
        ("", 20, "x" * 20),
        ("", 1, token),
        ("", 2, None),
    ]
    with pytest.raises(ValueError, match="4 sampling_params for 1 prompts"):
        llm.generate("a", params)
    assert [llm.generate("cached " * 9, GREEDY)[0].num_cached_tokens for _ in range(2)] == [0, 48]


def test_chat(llm):
    tokenizer, other = llm.get_tokenizer(), [*HELLO, {"role": "assistant", "content": "Well"}]
    results = llm.chat([HELLO, other], GREEDY)
    assert [each.prompt for each in results] == tokenizer.apply_chat_template([HELLO, other], tokenize=False)
    assert output_tokens(llm.chat(HELLO, GREEDY)) == output_tokens(llm.generate(results[0].prompt, GREEDY))
    assert llm.chat(other, GREEDY, continue_final_message=True)[0].prompt == "user: Hello\nassistant: Well"
    template = "{{ bos_token }}{{ mood }} {{ messages[0].content }} {{ add_generation_prompt }}"
    options = {"chat_template": template, "chat_template_kwargs": {"mood": "glad"}, "add_generation_prompt": False}
    assert llm.chat(HELLO, GREEDY, **options)[0].prompt == "<s>glad Hello False"
    assert llm.chat(HELLO, GREEDY)[0].prompt == results[0].prompt
    with pytest.raises(ValueError, match=r"conversation 1: messages\[0\].role"):
        llm.chat([HELLO, [{"content": "Hello"}]])


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [
        ("", "no tokens"),
        (None, "required"),
        ([VOCAB], "outside the vocabulary"),
        ([5] * 40000, "maximum context length"),
        (["a", "b"], "a string, or a list of token ids"),
        ("\ud800", "invalid Unicode"),
        ({"prompt": "a", "multi_modal_data": {"image": 1}}, "multi_modal_data: this model reads only text"),
    ],
)
def test_a_bad_prompt_is_named_before_any_runs(llm, prompt, problem):
    with pytest.raises(ValueError, match=f"^prompt 1: .*{problem}"):
        llm.generate(["a", prompt], SamplingParams(**ENDLESS))


@pytest.mark.slow
def test_bans_that_leave_no_token_name_their_prompt(llm):
    stuck = SamplingParams(allowed_token_ids=[70], token_ban_ranges=[[[70], 1, 2]])
    with pytest.raises(ValueError, match=r"prompt 1: allowed_token_ids: .* no token"):
        llm.generate(["a", "b"], [GREEDY, stuck])


def test_vllms_other_arguments_may_be_none(llm):
    assert llm.generate("a", GREEDY, lora_request=None, priority=None)[0].finished
    assert llm.chat(HELLO, GREEDY, tools=None, lora_request=None, chat_template_content_format="auto")[0].finished
    assert llm.beam_search("a", BeamSearchParams(2, 1), lora_request=None)
    with pytest.raises(ValueError, match=r"tools\[0\].name: it must be"):
        llm.chat(HELLO, tools=[{"type": "function"}])
    with pytest.raises(TypeError, match="generate has no argument 'lora'"):
        llm.generate("a", lora=None)


def test_more_prompts_than_a_request_may_hold_keep_their_order(llm, capsys):
    tokens = [2 + index % 300 for index in range(MOST_CHOICES + 1)]
    params = [SamplingParams(allowed_token_ids=[token], max_tokens=1 + token % 2) for token in tokens]
    results = llm.generate([[token] for token in tokens], params)
    assert output_tokens(results) == [[token] * (1 + token % 2) for token in tokens]
    shown = capsys.readouterr()
    assert "2,049/2,049 prompts in" in shown.err and "\r" not in shown.err and not shown.out
    llm.generate("a", GREEDY, use_tqdm=False)
    assert capsys.readouterr() == ("", "")


def test_threads_and_running_loops(llm):
    async def in_a_loop(prompt):
        return llm.generate(prompt, GREEDY)[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: asyncio.run(in_a_loop(prompt)), "abcdefgh"))
    assert output_tokens(results) == output_tokens(llm.generate(list("abcdefgh"), GREEDY))


@pytest.mark.timeout(60)
def test_control_c_frees_every_row(llm):
    (timer := threading.Timer(0.4, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a"] * 4 * ROWS, SamplingParams(**ENDLESS))
    finally:
        timer.cancel()  # After an early failure, it would interrupt pytest.
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 6


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"stream": True}, "no field 'stream'"),
        ({"top_p": 1.5}, "top_p: "),
        ({"temperature": float("nan")}, "temperature: "),
        ({"dry_base": 0}, "dry_base: "),
        ({"stop": [print]}, "stop: "),
        ({"stop": ""}, "stop: "),
        ({"n": 3, "best_of": 2}, "best_of: "),
        ({"length_penalty": 2}, "need use_beam_search"),
        ({"sampler_priority": ["best"]}, "'best' is not a sampler"),
        ({"guided_regex": "a+", "guided_choice": ["a"]}, "conflicts with guided_regex"),
    ],
)
def test_bad_settings_are_refused_when_made(fields, problem):
    with pytest.raises(ValueError, match=problem):
        SamplingParams(**fields)


def test_settings_are_values():
    params = SamplingParams(top_k=5, seed=None)
    assert (params.temperature, params.max_tokens, params.n, params.logprobs) == (1, 16, 1, None)
    (other := params.clone()).stop.append("x")
    assert pickle.loads(pickle.dumps(params)) == params != other
    assert (repr(other), SamplingParams().stop) == ("SamplingParams(top_k=5, stop=['x'])", [])


def test_bad_arguments_are_refused_before_a_start():
    with pytest.raises(TypeError, match="did you mean 'tensor_parallel_size'"):
        LLM("model", tensor_paralel_size=2)
    with pytest.raises(ValueError, match="gpu-memory-utilization"):
        LLM("model", gpu_memory_utilization=2)
    with pytest.raises(ValueError, match="speculative-config: method: 'medusa' is not one of"):
        LLM("model", speculative_config={"method": "medusa"})


def test_the_command_does_not_import_the_class():
    assert all(getattr(cypris, name) for name in cypris.__all__)
    code = "import sys, cypris.cli.main; assert not {'zmq', 'rich', 'fastapi', 'cypris.offline'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def script(model, text, **variables):
    head = "import os, sys, time, psutil\nfrom cypris import *\nllm = LLM(sys.argv[1])\n"
    return Service(head + text, model, command=(sys.executable, "-u", "-W", "error", "-c"), **variables)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "assert not {'torch', 'transformers'} & set(sys.modules)",
        "del llm; assert not psutil.Process().children()",
        "os.fork() or time.sleep(60); os.kill(os.getpid(), 9)",
    ],
)
def test_the_engine_ends_with_the_script(tiny, tmp_path, ending):
    wait = (
        f"llm.chat({HELLO})\nprint('answered')\nwhile not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.02)\n"
    )
    with script(tiny, wait + ending) as service:
        service.wait_for("answered")
        tree = service.running("cypris_engine") + service.running("cypris_workers")
        (tmp_path / "go").touch()
        assert_nothing_is_left(service, tree)
        if "fork" in ending:
            os.killpg(service.process.pid, signal.SIGKILL)
        assert service.process.returncode == (-signal.SIGKILL if "fork" in ending else 0)
        assert len(tree) == 2 and "Traceback" not in service.log


@pytest.mark.slow
def test_a_failed_start_raises_its_cause(tmp_path):
    others = descendants()
    with pytest.raises(EngineError, match=r"config\.json"):
        LLM(tmp_path, device="cpu")
    assert descendants() <= others


@pytest.mark.slow
def test_a_dead_engine_raises_its_cause(tiny, tmp_path):
    text = """
open(os.environ["FAULT_AFTER"], "w").close()
for attempt in range(2):
    try:
        llm.generate("a")
    except EngineError as error:
        print("raised", attempt, error)
"""
    faults = fault(0, "run", "fail") | {"FAULT_AFTER": str(tmp_path / "now")}
    with script(tiny, text, **faults, CYPRIS_MAX_RESTARTS="0") as service:
        service.wait_for("raised 0 .*the disk is on fire\nraised 1 .*the disk is on fire")
        assert eventually(lambda: service.process.poll() == 0)


@pytest.mark.slow
def test_a_call_outlives_its_worker_but_not_its_core(tiny, tmp_path):
    text = """
params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
before = llm.generate(["a", "b"], params)
open(os.environ["FAULT_AFTER"], "w").close()
after = llm.generate(["a", "b"], params)
print("equal", [each.outputs[0].token_ids for each in before] == [each.outputs[0].token_ids for each in after])
next(child for child in psutil.Process().children() if child.cmdline()[-1] == "cypris_engine").kill()
try:
    llm.generate("a")
except EngineError as error:
    print("raised", error)
"""
    files = {"FAULT_AFTER": str(tmp_path / "now"), "FAULT_ONCE": str(tmp_path / "done")}
    with script(tiny, text, **fault(0, "run", "crash"), **files, CYPRIS_DTYPE="float32") as service:
        service.wait_for(r"(?s)killed by SIGSEGV.*equal True\n.*raised the engine was killed by SIGKILL")
        assert_nothing_is_left(service, [])
