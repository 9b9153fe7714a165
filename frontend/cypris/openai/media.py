"""The parts of messages that are not text, as any of the three APIs spells them: OpenAI's two, and Anthropic's."""

from typing import Any

from cypris.errors import BadRequestError
from cypris.images.pictures import Picture
from cypris.text.content import Message
from cypris_proto.description import Abilities

RESULT_ROLES = ("tool", "function")


def with_pictures(message: Message, where: str) -> Message:
    """For a model that sees: its image parts become pictures."""
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [_as_picture(part, f"{where}.content[{at}]") for at, part in enumerate(content)]}


def pictures_in(messages: list[Message]) -> list[Picture]:
    contents = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part for content in contents for part in content if isinstance(part, Picture)]


def picture_of(part: Any, where: str) -> Picture:
    match part:
        case {"image_url": {"url": url} as inner}:
            return Picture.at(url, where, inner.get("detail") or part.get("detail"))
        case {"image_url": str(url)} | {"image": str(url)} | {"url": url} | {"source": {"type": "url", "url": url}}:
            return Picture.at(url, where, part.get("detail"))
        case {"source": {"type": "base64", "data": str(data)}}:
            return Picture.of_base64(data, where)
        case {"file_id": str()} | {"source": {"type": "file"}}:
            raise BadRequestError(where, "there are no stored files: send the image's data")
    raise BadRequestError(where, "an image part needs an image_url, or a source with base64 data or a url")


def without_media(part: Any, abilities: Abilities) -> Any:
    """A part of a tool's result. Agents send their history again and again, so to refuse one would end the session."""
    reads = "text and images" if abilities.images else "text"
    if kind := media_kind(part):
        return {"type": "text", "text": f"[{kind.capitalize()} left out: this model reads only {reads}.]"}
    return part


def media_left_out(parts: Any) -> list[str]:
    """What the header of ignored fields calls them."""
    return [f"tool_result.{kind}" for kind in map(media_kind, parts if isinstance(parts, list) else []) if kind]


def skipped_media(messages: list[Message]) -> list[str]:
    results = (message.get("content") for message in messages if message.get("role") in RESULT_ROLES)
    return list(dict.fromkeys(name for parts in results for name in media_left_out(parts)))


def media_kind(part: Any) -> str | None:
    match part:
        case {"type": "image" | "image_url" | "input_image"}:
            return "image"
        case {"type": "file" | "input_file"} | {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            return "file"
        case {"type": "input_audio"}:
            return "audio"
    return None


def _as_picture(part: Any, where: str) -> Any:
    return picture_of(part, where) if media_kind(part) == "image" else part
