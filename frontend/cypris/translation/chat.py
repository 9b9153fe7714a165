"""Collects another dialect's conversation and tools as a chat's."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cypris.bodies.decoding import Json, parse
from cypris.errors import BadRequestError
from cypris.http.body import ignored_fields_header
from cypris.images.deferring import NeedsImages, Result, after_images
from cypris.images.pictures import Content, Picture, joined
from cypris.openai.media import media_kind, media_left_out, picture_of, without_media
from cypris.openai.messages import TEXT_ONLY
from cypris.openai.requests import find_pictures
from cypris.openai.schema import ChatBody
from cypris.openai.tools import LONGEST_NAME, MOST_TOOLS
from cypris.served_model import ServedModel
from cypris_proto.description import Abilities


@dataclass
class _Turn:
    role: str
    texts: list[Content] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    fields: Json = field(default_factory=dict)

    def message(self) -> Json:
        message = {"role": self.role, "content": joined(filter(None, self.texts), "\n\n"), **self.fields}
        return message | {"reasoning_content": "\n\n".join(self.thoughts)} if self.thoughts else message


@dataclass(frozen=True)
class _Offer:
    function: Json
    where: str
    schema_field: str


class Chat:
    """Neighbouring turns of one role become one, since many templates insist that roles alternate."""

    def __init__(self, ignored: list[str], field_names: dict[str, str], abilities: Abilities = TEXT_ONLY) -> None:
        """`field_names` has the dialect's name for each of a chat's fields that it calls otherwise."""
        self.tools: dict[str, _Offer] = {}
        self._ignored, self._field_names = dict.fromkeys(ignored), field_names
        self._turns: list[_Turn] = []
        self._abilities = abilities

    def say(self, role: str, text: Content) -> None:
        if text or role == "user":
            self._turn(role).texts.append(text)

    def think(self, text: str) -> None:
        if text:
            self._turn("assistant").thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").fields.setdefault("tool_calls", []).append(call)

    def give_result(self, call_id: str, text: Content) -> None:
        self._turns.append(_Turn("tool", [text], fields={"tool_call_id": call_id}))

    def picture(self, part: Json, where: str) -> Picture:
        if not self._abilities.images:
            raise BadRequestError(where, f"{self._abilities.why_no_images}; send only text")
        return picture_of(part, where)

    def without_media(self, result: object) -> object:
        """Less those that the model cannot take."""
        if not isinstance(result, list):
            return result
        return [part if self._abilities.images and media_kind(part) == "image" else self._skip(part) for part in result]

    def offer(self, function: Json, where: str, schema_field: str) -> None:
        """It replaces one of the same name. `where` and its `schema_field` are the client's."""
        if len(function["name"]) > LONGEST_NAME:
            raise BadRequestError(f"{where}.name", f"it has at most {LONGEST_NAME} characters, with its namespace")
        self.tools[function["name"]] = _Offer(function, where, schema_field)
        if len(self.tools) > MOST_TOOLS:
            raise BadRequestError("tools", f"the most is {MOST_TOOLS}")

    def ignore(self, name: str) -> None:
        self._ignored[name] = None

    def headers(self) -> dict[str, str]:
        return ignored_fields_header(self._ignored)

    def ends_in_a_started_reply(self) -> bool:
        return any(turn.role == "assistant" and turn.texts and not turn.fields for turn in self._turns[-1:])

    def body(self, shared: Json, **translated: object) -> ChatBody:
        messages = [turn.message() for turn in self._turns]
        tools = [{"type": "function", "function": offer.function} for offer in self.tools.values()]
        given = {name: value for name, value in translated.items() if value is not None}
        with self._in_the_clients_words():
            if not messages:
                raise BadRequestError("messages", "it has no content")
            return parse(shared | given | {"messages": messages, "tools": tools}, ChatBody)

    def after_images(
        self, body: ChatBody, model: ServedModel, work: Callable[[], Result]
    ) -> Result | NeedsImages[Result]:
        """`after_chat_images`, in the client's words."""
        with self._in_the_clients_words():
            pictures = find_pictures(body, model)
        return after_images(model, pictures, body.cache_salt, self._in_the_clients_words()(work))

    @contextlib.contextmanager
    def _in_the_clients_words(self) -> Iterator[None]:
        """For work on the chat's body, whose errors would name fields that the client never sent."""
        try:
            yield
        except BadRequestError as error:
            field = error.field and self._clients_name(error.field)
            raise BadRequestError(field, error.problem, error.code) from None

    def _clients_name(self, path: str) -> str:
        if tool := re.match(r"tools\[(\d+)\](?:\.function)?(\.parameters)?(.*)", path):
            offer = list(self.tools.values())[int(tool[1])]
            return offer.where + (f".{offer.schema_field}" if tool[2] else "") + tool[3]
        return self._field_names.get(re.split(r"[.\[]", path)[0], path)

    def _skip(self, part: object) -> object:
        self._ignored |= dict.fromkeys(media_left_out([part]))
        return without_media(part, self._abilities)

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
