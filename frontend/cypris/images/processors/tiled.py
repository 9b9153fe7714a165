"""Families that cut an image into tiles, and add a small view of the whole."""

from PIL.Image import Image as Picture

from cypris.images.processors.base import Cut, Pieces, Processor


class Idefics3(Processor):
    EDGE, OVERVIEW = controls = ("<fake_token_around_image>", "<global-img>")
    image_processor = "Idefics3"

    def cut(self, picture: Picture) -> Cut:
        arrays = self.run(picture, return_row_col_info=True, do_pad=False)  # Tiles are alike, and need no mask.
        [[rows]], [[columns]] = arrays.pop("rows"), arrays.pop("cols")
        side = arrays["pixel_values"].shape[-1] // self.config.vision_config.patch_size
        run = side**2 // self.config.scale_factor**2
        pieces: Pieces = []
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                pieces += [f"{self.EDGE}<row_{row}_col_{column}>", run]
            pieces.append("\n\n" if row == rows else "\n")
        return Cut(arrays, [*pieces, self.EDGE + self.OVERVIEW, run, self.EDGE])


class InternVl(Processor):
    placeholder = feature_token = "<IMG_CONTEXT>"
    written = "{}\n"
    START, END = controls = ("<img>", "</img>")
    image_processor = "GotOcr2"

    def cut(self, picture: Picture) -> Cut:
        arrays = self.run(picture)
        tiles, _, height, _ = arrays["pixel_values"].shape
        side = int(height // self.config.vision_config.patch_size[0] * self.config.downsample_ratio)
        return Cut(arrays, [self.START, tiles * side**2, self.END])
