"""The request bodies, each with its translation to the internal request."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from cypris.bodies.fields import Count, ModelBody, OneOrSeveralTexts
from cypris.embeddings.request import PoolingRequest, Text, Texts
from cypris.errors import BadRequestError
from cypris.served_model import ServedModel

Positive = Annotated[int, Meta(ge=1)]


class Document(Struct):
    text: str


class PoolingBody(ModelBody, kw_only=True):
    add_special_tokens: bool = True
    prompt_name: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] = 0  # -1 is the model's limit, and 0 is off.
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    user: Any = None  # A label of the client's own.

    def request(self, texts: Texts, queries: Texts | None = None, **settings: Any) -> PoolingRequest:
        if self.truncate_prompt_tokens and self.truncate is False:
            raise BadRequestError("truncate_prompt_tokens", "it conflicts with truncate: false")
        return PoolingRequest(
            texts,
            queries,
            add_special_tokens=self.add_special_tokens,
            truncate=True if self.truncate_prompt_tokens else self.truncate,
            longest=self.truncate_prompt_tokens if self.truncate_prompt_tokens > 0 else None,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            **settings,
        )


class EmbeddingSettings(PoolingBody, kw_only=True):
    dimensions: Positive | None = None
    normalize: bool | None = None

    def embed(self, field: str, items: list[Text]) -> PoolingRequest:
        return self.request(Texts(field, items, self.prompt_name), dimensions=self.dimensions, normalize=self.normalize)


class ScoreSettings(PoolingBody, kw_only=True):
    use_activation: bool = True
    max_tokens_per_doc: Count = 0

    def score(
        self, model: ServedModel, fields: tuple[str, str], queries: list[Text], texts: list[Text]
    ) -> PoolingRequest:
        """Texts that are embedded apart get the checkpoint's prompts for queries and for documents."""
        apart = (pooling := model.abilities.pooling) and pooling.task == "embed"
        return self.request(
            Texts(fields[1], texts, "document", self.max_tokens_per_doc),
            Texts(fields[0], queries, self.prompt_name or ("query" if apart else None)),
            use_activation=self.use_activation,
        )


class EmbeddingBody(EmbeddingSettings, kw_only=True):
    input: OneOrSeveralTexts
    encoding_format: Literal["float", "base64"] = "float"
    # vLLM's other values would give other bytes.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


class RerankBody(ScoreSettings, kw_only=True):
    query: str | Document
    documents: list[str | Document]
    top_n: Count = 0  # 0 is all.
    return_documents: bool = True


class ScoreBody(ScoreSettings, kw_only=True):
    queries: str | list[str] | None = None
    documents: str | list[str | Document] | None = None
    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    encoding_format: Literal["float"] = "float"

    def side(self, name: str, older: str) -> tuple[str, list[Text]]:
        """The name under which it was sent, and its texts."""
        sent = [each for each in (name, older) if getattr(self, each) is not None]
        if len(sent) != 1:
            raise BadRequestError(name, f"send either it or {older}")
        value = getattr(self, sent[0])
        return sent[0], [value] if isinstance(value, str) else list(map(text_of, value))


def text_of(document: str | Document) -> str:
    return document if isinstance(document, str) else document.text
