"""Times `LLM` and sentence-transformers in turns on the same texts: `python -m cypris.bench.embeddings MODEL`.

A cross-encoder scores the texts against one query. It prints one JSON line. sentence-transformers must be installed.
"""

import argparse
import importlib
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from cypris import LLM

QUERY = "how does the river reach the old town"
WORDS = """
    the of and to in a is that for it as was with be by on not this are or from at which but have an they one were
    river town market winter engine garden history language measure network question harbour village mountain letter
    old small public early distant careful electric northern unexpectedly photosynthesis reorganization 1987 3.14 , .
""".split()  # noqa: SIM905
MEDIAN_WORDS, MOST_WORDS = 40, 400


def mixed_texts(count: int, seed: int = 0) -> list[str]:
    """Their lengths are log-normal: mostly sentences, with some titles and some pages."""
    draw = random.Random(seed)
    lengths = (min(MOST_WORDS, 1 + int(MEDIAN_WORDS * draw.lognormvariate(0, 1))) for _ in range(count))
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


def main() -> None:
    parser = argparse.ArgumentParser("python -m cypris.bench.embeddings", description=__doc__)
    parser.add_argument("model", help="A folder or a model id.")
    parser.add_argument("--score", action="store_true", help="The model is a cross-encoder.")
    parser.add_argument("--texts", type=int, default=1000, help="In each round. Default: 1000.")
    parser.add_argument("--rounds", type=int, default=3, help="The median counts. Default: 3.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32", help="Of both.")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32], help="Theirs. Default: 32.")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="Further arguments of LLM.")
    print(json.dumps(compare(parser.parse_args())))


def compare(arguments: argparse.Namespace) -> dict[str, Any]:
    library = importlib.import_module("sentence_transformers")  # It is no dependency, and brings torch.
    kind = library.CrossEncoder if arguments.score else library.SentenceTransformer
    reference = kind(arguments.model, device=arguments.device, model_kwargs={"dtype": arguments.dtype})

    def theirs(size: int) -> Callable[[list[str]], Any]:
        if arguments.score:
            return lambda texts: reference.predict([(QUERY, text) for text in texts], batch_size=size)
        return lambda texts: reference.encode(texts, batch_size=size)

    with LLM(arguments.model, device=arguments.device, dtype=arguments.dtype, **arguments.options) as llm:

        def ours(texts: list[str]) -> Any:
            if arguments.score:
                return [result.outputs.score for result in llm.score(QUERY, texts, use_tqdm=False)]
            return [result.outputs.embedding for result in llm.embed(texts, use_tqdm=False)]

        runners = {"cypris": ours} | {f"sentence_transformers_{size}": theirs(size) for size in arguments.batch_sizes}
        rates: dict[str, list[float]] = {name: [] for name in runners}
        difference = 0.0
        for seed in range(arguments.rounds + 1):  # The first warms up. Each has new texts, so that no cache helps.
            texts, results = mixed_texts(arguments.texts if seed else arguments.texts // 4 + 1, seed), []
            for name, runner in runners.items():
                started = time.perf_counter()
                results.append(runner(texts))
                rates[name].append(len(texts) / (time.perf_counter() - started))
            difference = max(difference, float(np.abs(np.subtract(results[0], results[1])).max()))
    figures = {f"{name}_texts_s": round(statistics.median(each[1:]), 1) for name, each in rates.items()}
    return figures | {"largest_difference": difference}


if __name__ == "__main__":
    main()
