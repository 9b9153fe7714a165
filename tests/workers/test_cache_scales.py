import logging
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from cypris_proto.errors import StartupError
from cypris_workers.checkpoint.tensor_files import list_tensors
from cypris_workers.loading.cache_scales import read_cache_scales


@pytest.fixture
def read(tmp_path):
    """Of twelve layers with three KV heads, the last has these tensors."""

    def read(tensors, head_norm=False):
        path = tmp_path / "model.safetensors"
        save_file({f"model.layers.11.self_attn.{name}": torch.as_tensor(x) for name, x in tensors.items()}, path)
        scales = read_cache_scales(
            list_tensors(path), SimpleNamespace(windows=[None] * 12, kv_heads=3, head_norm=head_norm)
        )
        assert (scales.shape, scales.dtype) == ((12, 2, 3), torch.float32)
        assert (scales[:11] == 1).all()
        return scales[11].tolist()

    return read


@pytest.mark.parametrize("spelling", ["{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale"])
def test_each_spelling(spelling, read):
    tensors = {spelling.format("k"): 0.5, spelling.format("v"): [0.25], spelling.format("q"): 9.0}
    assert read(tensors) == [[0.5] * 3, [0.25] * 3]


def test_one_scale_serves_whichever_has_none_of_its_own(read):
    assert read({"kv_scale": 0.5}) == [[0.5] * 3] * 2
    assert read({"kv_scale": 0.5, "v_scale": 2.0}) == [[0.5] * 3, [2.0] * 3]


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1)])
def test_a_scale_for_each_head(shape, read):
    assert read({"k_scale": torch.tensor([2.0, 3, 4]).bfloat16().view(shape)}) == [[2, 3, 4], [1, 1, 1]]


def test_a_scale_of_the_keys_before_their_norm_is_not_used(read):
    assert read({"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0}, head_norm=True) == [[1] * 3, [2] * 3]
    assert read({"k_scale": 0.5}, head_norm=True)[0] == [0.5] * 3


def test_the_log_says_what_is_used(read, caplog):
    with caplog.at_level(logging.INFO):
        assert read({"k_zero_point": 7, "prob_scale": 3.0, "k_proj.weight_scale": 5.0}) == [[1] * 3] * 2
        read({"k_scale": 0.5})
    without, partly = caplog.messages
    assert "no scales" in without
    assert "1 of its 24 scales" in partly


@pytest.mark.parametrize(
    "scale", [0.0, -1.0, torch.nan, torch.inf, 1e-44, [1.0, 0.0, 1.0], [1.0, 1.0], [[1.0] * 3] * 3, 1]
)
def test_a_wrong_scale_is_refused_by_name(scale, read):
    with pytest.raises(StartupError, match=r"layers\.11\.self_attn\.v_scale in model\.safetensors .*--kv-cache-dtype"):
        read({"v_scale": scale})
