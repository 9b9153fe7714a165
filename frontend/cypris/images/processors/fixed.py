"""Families that give every image the same number of features."""

from PIL.Image import Image as Picture

from cypris.images.processors.base import Cut, Processor, plain_template


class Gemma3(Processor):
    placeholder, feature_token = "<start_of_image>", "<image_soft_token>"
    controls = ("<end_of_image>",)
    whole = "runs"
    image_processor = "Gemma3"

    def cut(self, picture: Picture) -> Cut:
        if self.library.do_pan_and_scan:
            raise ValueError('pan-and-scan is not supported: give --mm-processor-kwargs {"do_pan_and_scan": false}')
        return Cut(self.run(picture), ["\n\n<start_of_image>", self.config.mm_tokens_per_image, "<end_of_image>\n\n"])


class PaliGemma(Processor):
    words = (*(f"<loc{place:04}>" for place in range(1024)), *(f"<seg{code:03}>" for code in range(128)))
    template = plain_template(between="\n")
    needs_bos = images_first = True
    whole = "prompt"
    image_processor = "Siglip"

    def cut(self, picture: Picture) -> Cut:
        arrays = self.run(picture)
        return Cut(arrays, [(arrays["pixel_values"].shape[-1] // self.config.vision_config.patch_size) ** 2])

    def frame(self, texts: list[str], bos: str, *, open_ended: bool) -> list[str]:
        *before, last = texts
        return [*before, bos + last + ("" if open_ended else "\n")]


class Chameleon(Processor):
    START, END, TURN_END = controls = ("<racm3:break>", "<eoss>", "<reserved08706>")
    template = plain_template(between=TURN_END)
    most_ratio = 50  # The shorter side is scaled up before the middle is cut out.
    image_processor = "Chameleon"

    def cut(self, picture: Picture) -> Cut:
        arrays = self.run(picture)
        side = arrays["pixel_values"].shape[-1] >> len(self.config.vq_config.channel_multiplier) - 1
        return Cut(arrays, [self.START, side**2, self.END])

    def frame(self, texts: list[str], bos: str, *, open_ended: bool) -> list[str]:
        *before, last = super().frame(texts, bos, open_ended=open_ended)
        return [*before, last if open_ended else last + self.TURN_END]


class Blip2(Processor):
    template = (  # An image with no text asks for a caption.
        "{% for turn in messages if turn.content %}{{ '' if loop.first else ' ' }}"
        "{% if turn.role == 'user' and not turn.content.startswith('Question:') %}Question: {{ turn.content }} Answer:"
        "{% else %}{{ turn.content }}{% endif %}{% endfor %}"
    )
    images_first = True
    image_processor = "Blip"

    def cut(self, picture: Picture) -> Cut:
        return Cut(self.run(picture), [self.config.num_query_tokens])

    def frame(self, texts: list[str], bos: str, *, open_ended: bool) -> list[str]:
        *before, last = texts
        return [*before, bos + last]
