"""From a text in which marks stand for images, to a prompt in which runs of tokens do."""

import re
import secrets

from tokenizers import Tokenizer

from cypris.errors import BadRequestError
from cypris.images.processors import Processed, Processor
from cypris.images.processors.base import Pieces
from cypris.text.content import IMAGE_MARK, Message, image_mark, misplaced
from cypris.text.markers import GAP, Markers
from cypris.text.prompt import Prompt, Span
from cypris_proto.description import TextInterface
from cypris_proto.images import ImageUse

_BREAK = secrets.token_hex(16)  # The texts on its two sides are encoded apart.
_OPENING = secrets.token_hex(16)  # After a break: the text gets a BOS, unless it has one.


class Placer:
    def __init__(self, processor: Processor, text: TextInterface, tokenizer: Tokenizer, markers: Markers) -> None:
        self.processor, self._markers = processor, markers
        self._bos_id = text.tokenizer.bos_id
        if processor.needs_bos:
            self._bos_id = tokenizer.token_to_id(text.tokenizer.special_tokens.get("bos_token", ""))
        feature_id = tokenizer.token_to_id(processor.feature_token) or 0
        self._feature_id = feature_id if feature_id < text.vocab_size else 0  # Older checkpoints have no such token.

    def check_count(self, field: str, count: int) -> None:
        if count > (most := self.processor.interface.most_images):
            raise BadRequestError(field, f"{count} images are more than the limit of {most}: see --limit-mm-per-prompt")

    def mark_message(self, message: Message, images: list[Processed]) -> Message:
        """Its content becomes a string, and its images join `images`."""
        if isinstance(message["content"], str):
            return message
        pieces, last = [], None
        for part in message["content"]:
            if part["type"] == "image":
                images.append(part["image"])
                if self.processor.images_first:
                    continue
            if last:
                pieces.append("\n" if last == part["type"] == "text" else self.processor.beside)
            pieces.append(part["text"] if part["type"] == "text" else image_mark(len(images) - 1))
            last = part["type"]
        return message | {"content": "".join(pieces)}

    def mark_text(self, text: str, count: int, *, placeholders: bool) -> str:
        """Where the text has no placeholders, the images come first."""
        processor, numbers = self.processor, list[int]()

        def mark(found: re.Match[str]) -> str:
            numbers.append(int(found[1][:9]) - 1 if found.lastindex else len(numbers))
            return "" if processor.images_first else image_mark(numbers[-1])

        text = re.sub(processor.raw_placeholder, mark, text) if placeholders else text
        if numbers and sorted(numbers) != list(range(count)):
            problem = f"it needs one {processor.placeholder} for each of the {count} images, and has {len(numbers)}"
            raise BadRequestError("prompt", problem)
        if numbers or processor.images_first:
            return text
        return "".join(processor.written.format(image_mark(index)) + processor.beside for index in range(count)) + text

    def place(
        self, field: str, text: str, images: list[Processed], *, add_bos: bool, open_ended: bool = False
    ) -> Prompt:
        """Runs are found by their gaps and not by their tokens, which a user's text could give too."""
        self.check_count(field, len(images))
        processor = self.processor
        if processor.images_first:
            text = "".join(map(image_mark, range(len(images)))) + text
        split = IMAGE_MARK.split(text)
        order = list(map(int, split[1::2]))
        if sorted(order) != list(range(len(images))):
            raise misplaced(len(order), len(images))
        images = [images[index] for index in order]
        bos = _BREAK + _OPENING if add_bos or processor.needs_bos else ""
        first, *afters = processor.frame(split[::2], bos, open_ended=open_ended)
        pieces = [processor.pieces(image, index) for index, image in enumerate(images)]
        text = first + "".join(self._spell(its) + after for its, after in zip(pieces, afters, strict=True))
        tokens, runs = self._fill(self._tokens(text), pieces)
        uses = [ImageUse(image.image.digest, its, image.columns) for image, its in zip(images, runs, strict=True)]
        data = {image.image.digest: image.image for image in images}
        return Prompt(tokens, uses, self._whole_spans(uses, len(tokens)), data)

    def _whole_spans(self, uses: list[ImageUse], length: int) -> list[Span]:
        if self.processor.whole == "nothing":
            return []
        return [(0, length)] if self.processor.whole == "prompt" else [run for use in uses for run in use.runs]

    def _spell(self, pieces: Pieces) -> str:
        edge = _BREAK if self.processor.encodes_apart else ""
        return edge + "".join(self._markers.gap if isinstance(piece, int) else piece for piece in pieces) + edge

    def _tokens(self, text: str) -> list[int]:
        tokens: list[int] = []
        encode = self._markers.encoder_for(text)
        for stretch in text.split(_BREAK):
            opens = stretch.startswith(_OPENING)
            ids = encode(stretch.removeprefix(_OPENING))
            if opens and self._bos_id is not None and ids[:1] != [self._bos_id]:
                tokens.append(self._bos_id)
            tokens += ids
        return tokens

    def _fill(self, gapped: list[int], pieces: list[Pieces]) -> tuple[list[int], list[list[Span]]]:
        """Each GAP becomes a run. Returns the tokens, and each image's runs."""
        tokens: list[int] = []
        runs: list[list[Span]] = [[] for _ in pieces]
        done = 0
        for its_runs, its_pieces in zip(runs, pieces, strict=True):
            for length in (piece for piece in its_pieces if isinstance(piece, int)):
                gap = gapped.index(GAP, done)
                tokens += gapped[done:gap] + [self._feature_id] * length
                its_runs.append((len(tokens) - length, len(tokens)))
                done = gap + 1
        return tokens + gapped[done:], runs
