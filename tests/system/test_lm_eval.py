"""The real lm-eval gets the same scores from a server as from transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.formats.tools import environment, run
from tests.support.models import SMOL
from tests.support.server import Server

pytestmark = pytest.mark.clients

WINDOW = 64  # Shorter than the first story, which is then scored in pieces.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a kind of cheese"], 0),
    ("Water freezes when it gets very", ["loud", "cold", "hot"], 1),
    ("Bees are insects that make", ["bricks", "milk", "honey"], 2),
    ("Seventeen times twenty-three is", ["391", "100", "381"], 0),
    ("In Japanese, the word for a cat is", ["犬 🐕", "猫 🐈", "neko, or café"], 1),
    ("One, two, three, four,", ["five, six", "seven, eight", "nine"], 0),
]
STORIES = [
    "The ferry left the harbour at dawn with eleven goats, a piano and a schoolteacher who had never seen the sea. "
    "By noon the fog was so thick that the captain steered by the sound of the bell on the northern rock, and by "
    "evening the goats had eaten most of the chart. Nobody on the island was surprised: it happened every spring, "
    "and the piano always arrived in tune.",
    "Zoë ordered a crème brûlée.\n\nIt cost 7,50 € 🙂",
]
SHARED = {"dataset_path": "json", "test_split": "test"}
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "story",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
    "generate": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": " {{choices[answer]}}",
        "generation_kwargs": {"until": [".", "\n", ", s"], "do_sample": False, "max_gen_toks": 10},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    questions = [{"question": text, "choices": choices, "answer": answer} for text, choices, answer in QUESTIONS]
    for name, task in TASKS.items():
        rows = [{"story": story} for story in STORIES] if name == "rolling" else questions
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}}
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | SHARED | source | task))


def evaluate(folder, backend, *flags, **arguments):
    """The scores by metric, and the responses behind them by task."""
    listed = ",".join(f"{name}={value}" for name, value in arguments.items())
    words = ["--model", backend, "--model_args", listed, "--tasks", ",".join(TASKS), "--include_path", folder]
    words += ["--batch_size", "4", "--log_samples", "--output_path", folder / backend, *flags]
    run(environment("lm-eval"), "-m", "lm_eval", *words, cwd=folder)
    (results,) = (folder / backend).glob("*/results_*.json")
    responses = {}
    for name in TASKS:
        (samples,) = results.parent.glob(f"samples_{name}_*.jsonl")
        responses[name] = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
    tasks = json.loads(results.read_text())["results"].values()
    return {name: score for task in tasks for name, score in task.items() if isinstance(score, float)}, responses


def test_local_completions_scores_as_the_hf_backend_does(tmp_path, monkeypatch):
    write_tasks(tmp_path)
    environment("lm-eval")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    with Server("run", SMOL, "--dtype", "float32", OMP_NUM_THREADS="1") as server, ThreadPoolExecutor() as pool:
        hf = pool.submit(
            evaluate, tmp_path, "hf", "--device", "cpu", pretrained=SMOL, dtype="float32", max_length=WINDOW
        )
        url, window = f"{server.url}/v1/completions", WINDOW + 2  # This backend keeps two tokens of its window free.
        scores, ours = evaluate(tmp_path, "local-completions", model=SMOL, base_url=url, max_length=window)
    expected, theirs = hf.result()

    assert ours["generate"] == theirs["generate"]
    assert scores == pytest.approx(expected, rel=1e-4) and scores["word_perplexity,none"] > 1
    assert 0 < scores["acc,none"] < 1 and 0 < scores["exact_match,none"] < 1
    pairs = [
        pair for question in zip(ours["choice"], theirs["choice"], strict=True) for pair in zip(*question, strict=True)
    ]
    assert len(pairs) == 18
    for (logprob, greedy), (their_logprob, their_greedy) in pairs:
        assert (float(logprob), greedy) == (pytest.approx(float(their_logprob), abs=1e-3), their_greedy)
