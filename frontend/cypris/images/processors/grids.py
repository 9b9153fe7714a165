"""Families whose features form one grid, in the image's own proportions."""

from PIL.Image import Image as Picture

from cypris.images.processors.base import Cut, Pieces, Processor, plain_template


class QwenVl(Processor):
    placeholder = feature_token = "<|image_pad|>"
    written = "<|vision_start|>{}<|vision_end|>"
    controls = ("<|vision_start|>", "<|vision_end|>")
    image_processor = "Qwen2VL"

    def cut(self, picture: Picture) -> Cut:
        arrays = self.run(picture)
        rows, columns = (int(side) // self.library.merge_size for side in arrays["image_grid_thw"][0, 1:])
        return Cut(arrays, [rows * columns], columns)


class Fuyu(Processor):
    placeholder = feature_token = "|SPEAKER|"
    ROW_END, TEXT_START = controls = ("|NEWLINE|", "<s>")
    ANSWER = "<0x04>"
    template = plain_template(between="\n")
    images_first = encodes_apart = True
    image_processor = "Fuyu"
    needs_torch = True

    def cut(self, picture: Picture) -> Cut:
        padded, patch = self.run(picture), self.library.patch_size
        rows = -(-int(padded["image_unpadded_heights"][0, 0]) // patch.height)
        columns = -(-int(padded["image_unpadded_widths"][0, 0]) // patch.width)
        patches = self.library.patchify_image(padded["images"][0, 0, :, : rows * patch.height, : columns * patch.width])
        row: Pieces = [columns, self.ROW_END]
        return Cut({"image_patches": patches}, [*row * rows, self.TEXT_START])

    def frame(self, texts: list[str], bos: str, *, open_ended: bool) -> list[str]:
        *before, last = texts
        return [*before, last if open_ended else last + self.ANSWER] if before else [bos + last]
