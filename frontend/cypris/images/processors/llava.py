"""LLaVA, which sees one square, and LLaVA-NeXT, which adds a grid of tiles."""

from PIL.Image import Image as Picture

from cypris.images.processors.base import Cut, Processor
from cypris_proto.images import ImageInterface

LONGEST_PADDED_SIDE = 8192


class Llava(Processor):
    written = "{}\n"
    most_ratio = 50  # The shorter side is scaled up before the middle is cut out.
    image_processor = "CLIP"

    def __init__(self, interface: ImageInterface) -> None:
        super().__init__(interface)
        self.placeholder = self.feature_token = interface.processor.get("image_token") or self.placeholder

    def cut(self, picture: Picture) -> Cut:
        if self.library.do_pad and max(picture.size) > LONGEST_PADDED_SIDE:
            raise ValueError(f"it pads images to squares, whose side may be at most {LONGEST_PADDED_SIDE}")
        arrays = self.run(picture)
        return Cut(arrays, [self._of_square(arrays["pixel_values"].shape[-1])])

    def _of_square(self, pixels: int) -> int:
        vision = self.config.vision_config
        has_class_token = not vision.model_type.startswith("siglip")
        drops_first = self.config.vision_feature_select_strategy == "default"
        return int((pixels // vision.patch_size) ** 2 + has_class_token - drops_first)


class LlavaNext(Llava):
    most_ratio = Processor.most_ratio
    image_processor = "LlavaNext"

    def cut(self, picture: Picture) -> Cut:
        from transformers.image_processing_utils import select_best_resolution

        arrays, (width, height) = self.run(picture, do_pad=True), picture.size
        tile = arrays["pixel_values"].shape[-1]
        canvas = select_best_resolution((height, width), self.library.image_grid_pinpoints)
        rows, columns = (side // tile * (tile // self.config.vision_config.patch_size) for side in canvas)
        # The features of the canvas's padding are dropped, and each row that is left gets one for its end.
        if width / height > columns / rows:
            rows -= (rows - int(round(height * (columns / width), 7))) // 2 * 2
        else:
            columns -= (columns - int(round(width * (rows / height), 7))) // 2 * 2
        return Cut(arrays, [self._of_square(tile) + rows * (columns + 1)])
