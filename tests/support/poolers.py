"""Tiny random models that pool, and requests for their vectors."""

import json
import random

import torch
import transformers
from torch.nn.functional import normalize

from cypris_proto.engine_messages import TokenRequest
from cypris_proto.pooling import Pool
from cypris_proto.sampling import Sampling
from cypris_workers.random_checkpoint import write_tokenizer
from tests.support.models import VOCAB, edit_json

SHAPE = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "max_position_embeddings": 258, "pad_token_id": 1, "bos_token_id": 0}
OWN_KEYS = {"distilbert": {"hidden_dim": 128}, "roberta": {"type_vocab_size": 1}, "bert": {}}


def write_pooler(folder, model_type="bert", head="", **settings):
    """`head` completes the name of an AutoModel, as ForMaskedLM does."""
    torch.manual_seed(0)
    keys = SHAPE | OWN_KEYS.get(model_type, {"num_key_value_heads": 2, "eos_token_id": 0}) | settings
    config = transformers.AutoConfig.for_model(model_type, **keys)
    model = getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation="eager")
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        parameter.normal_(float("norm" in name.lower() and name.endswith("weight")), 0.2)
    model.save_pretrained(folder)
    write_tokenizer(folder, VOCAB)
    edit_json(folder / "tokenizer_config.json", pad_token="</s>")
    return model


def write_modules(folder, *kinds, **pooling):
    """As sentence-transformers 2 did. `pooling` are the keys of the Pooling module."""
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds, 1))]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate(zip(paths, ("Transformer", *kinds), strict=True))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64} | pooling))


def prompts_of(*lengths):
    """None has the padding token."""
    rng = random.Random(0)
    return [rng.choices(range(2, VOCAB), k=length) for length in lengths]


def pooled_request(engine, index, prompt, first=0, second_segment=None):
    pooling = engine.description.abilities.pooling
    pool = Pool(len(prompt) - 1 if pooling.reads_last_token else first, second_segment)
    spans = [(0, len(prompt))] * pooling.is_encoder
    return TokenRequest(index, prompt, len(prompt), 0, Sampling(), whole_spans=spans, pool=pool)


def vectors_of(engine, prompts, **options):
    results = engine.serve([pooled_request(engine, *each, **options) for each in enumerate(prompts)])
    assert [result.error for result in results] == [None] * len(prompts)
    return torch.stack([result.vector for result in results])


def states_of(model, prompt):
    return model.base_model(torch.tensor([prompt])).last_hidden_state[0]


def means_of(model, prompts):
    return torch.stack([states_of(model, prompt).mean(0) for prompt in prompts])


def last_tokens_of(model, prompts):
    return normalize(torch.stack([states_of(model, prompt)[-1] for prompt in prompts]))


def assert_same(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
