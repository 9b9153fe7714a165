"""Chameleon quantizes an image into tokens of its vocabulary. Its features are their embeddings."""

from typing import ClassVar

import torch
from torch import Tensor, nn
from transformers.initialization import no_init_weights
from transformers.models.chameleon import modeling_chameleon as theirs

from cypris_workers.checkpoint.json_files import section
from cypris_workers.layers.parameters import blank
from cypris_workers.vision.encoder import Arrays, Encoder, Settings
from cypris_workers.vision.encoders.tiled import config_of
from cypris_workers.vision.wiring import Names

MAPS_AT_ONCE = 8  # Of the first level's size: a block's input, its steps, and a convolution's workspace.


class Chameleon(Encoder):
    UNUSED: ClassVar[Names] = (r"vqmodel\.(decoder|post_quant_conv)\.",)

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._config = config = config_of(theirs.ChameleonVQVAE, section(settings.config, "vq_config"))
        with no_init_weights():
            self.vqmodel = theirs.ChameleonVQVAE(config)
        self.vqmodel.post_quant_conv = nn.Identity()
        tokens = theirs.ChameleonImageVocabularyMapping(settings.config["vocabulary_map"]).img2bpe
        self.embedded_tokens = [tokens.get(code, 0) for code in range(config.num_embeddings)]
        self.embedded = blank(config.num_embeddings, settings.hidden)
        self.most_features = (config.resolution >> len(config.channel_multiplier) - 1) ** 2

    def forward(self, arrays: Arrays) -> Tensor:
        codes = self.vqmodel.encode(arrays["pixel_values"], return_dict=True).image_tokens
        return self.embedded[codes.flatten()]

    def sample(self, features: int) -> Arrays:
        return {"pixel_values": torch.zeros(1, 3, self._config.resolution, self._config.resolution)}

    def scratch_bytes(self, features: int, element: int) -> int:
        config = self._config
        first_level = config.resolution**2 * config.base_channels * config.channel_multiplier[0]
        return int(element * (MAPS_AT_ONCE * first_level + 4 * self.most_features * config.num_embeddings))
