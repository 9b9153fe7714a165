"""What each route takes and gives, by "METHOD path"."""

from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Struct

from cypris.admin.routes import LoraLoad, LoraName, NamedPath
from cypris.anthropic.schema import MessagesBody
from cypris.bodies.decoding import Json
from cypris.embeddings.dialects import BODIES
from cypris.embeddings.schema import EmbeddingBody, RerankBody, ScoreBody
from cypris.http.openapi.shapes import named
from cypris.kobold.schema import CountBody, GenerateBody, KeyBody, SoftPromptBody
from cypris.openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from cypris.playground.routes import FILES, MEDIA_TYPES
from cypris.responses.schema import ResponsesBody


@dataclass(frozen=True)
class Operation:
    summary: str
    reply: Any = None  # The shape of its JSON.
    body: type[Struct] | None = None
    example: Json | None = None  # Of the body.
    event: str | None = None  # The name of the shape of its stream's chunks.
    text: str | None = None  # The media type of a reply that is not JSON.
    query: dict[str, Any] = field(default_factory=dict)  # A shape.
    takes_file: bool = False  # Its body is the file of --config.


@dataclass(frozen=True)
class Group:
    error: str  # The name of its errors' shape.
    operations: dict[str, Operation]


_HELLO = [{"role": "user", "content": "Hello!"}]
_STORY = {"prompt": "Once upon a time"}
_KEY = {"genkey": "KCPP1234"}

_TOKENS = {
    "tokenize": Operation("Tokenize a prompt or a chat", named("Tokens"), TokenizeBody, _STORY),
    "detokenize": Operation("Spell tokens out", {"prompt": str}, DetokenizeBody, {"tokens": [72, 105]}),
}
_OPENAI = {
    "GET /v1/models": Operation("List the model and its adapters", {"object": "list", "data": [named("Model")]}),
    "GET /v1/models/{name}": Operation("Describe the model or an adapter", named("Model")),
    "POST /v1/completions": Operation(
        "Continue a text", named("Completion"), CompletionBody, _STORY | {"max_tokens": 8}, "Completion"
    ),
    "POST /v1/chat/completions": Operation(
        "Answer a chat", named("ChatCompletion"), ChatBody, {"messages": _HELLO, "max_tokens": 8}, "ChatChunk"
    ),
    **{f"POST {prefix}/{name}": operation for prefix in ("/v1", "") for name, operation in _TOKENS.items()},
}
_RESPONSES = {
    "POST /v1/responses": Operation(
        "Make a response", named("Response"), ResponsesBody, {"input": "Hello!", "max_output_tokens": 8}, "NamedEvent"
    ),
    "POST /v1/responses/input_tokens": Operation(
        "Count an input's tokens", {"input_tokens": int}, ResponsesBody, {"input": "Hello!"}
    ),
    "GET /v1/responses/{response_id}": Operation("Read a stored response", named("Response")),
    "DELETE /v1/responses/{response_id}": Operation("Delete a stored response", {"id": str, "deleted": bool}),
    "POST /v1/responses/{response_id}/cancel": Operation("Always refused: to cancel a response, close its connection"),
}
_ANTHROPIC = {
    "POST /v1/messages": Operation(
        "Answer a chat", named("AnthropicMessage"), MessagesBody, {"messages": _HELLO, "max_tokens": 8}, "NamedEvent"
    ),
    "POST /v1/messages/count_tokens": Operation(
        "Count a chat's tokens", {"input_tokens": int}, MessagesBody, {"messages": _HELLO}
    ),
}
_POOLING: dict[type[Struct], Operation] = {
    EmbeddingBody: Operation("Embed texts", named("Embeddings"), example={"input": ["A cat.", "A dog."]}),
    RerankBody: Operation("Rank documents", named("Ranking"), example={"query": "Pets", "documents": ["Cat", "Oak"]}),
    ScoreBody: Operation("Score pairs", named("Scores"), example={"queries": "Pets", "documents": ["Cat", "Oak"]}),
}
_GENERATE = Operation("Continue a text", named("KoboldResults"), GenerateBody, _STORY | {"max_length": 8})
_CHECK = Operation("Read a generation's text so far", named("KoboldResults"), query={"genkey?": str})
_KOBOLD = {
    "POST /api/v1/generate": _GENERATE,
    "POST /api/extra/generate/stream": replace(_GENERATE, reply=None, event="KoboldToken"),
    "GET /api/extra/generate/check": _CHECK,
    "POST /api/extra/generate/check": replace(_CHECK, body=KeyBody, example=_KEY),
    "POST /api/extra/abort": Operation("End a generation", dict, KeyBody, _KEY, query={"genkey?": str}),
    "POST /api/extra/tokencount": Operation("Tokenize a prompt", {"value": int, "ids": [int]}, CountBody, _STORY),
    "GET /api/v1/model": Operation("Name the model", {"result": str}),
    "GET /api/v1/info/version": Operation("Tell the version of Kobold's API", {"result": str}),
    "GET /api/v1/config/max_length": Operation("Suggest an output's length", {"value": int}),
    "GET /api/v1/config/max_context_length": Operation("Tell the context's length", {"value": int}),
    "GET /api/extra/true_max_context_length": Operation("Tell the context's length", {"value": int}),
    "GET /api/extra/version": Operation("Tell which KoboldCpp it stands in for", {"result": str, "version": str}),
    "GET /api/extra/preloadstory": Operation("Offer no story", dict),
    "GET /api/v1/config/soft_prompts_list": Operation("List the soft prompts", {"values": [{"value": str}]}),
    "GET /api/v1/config/soft_prompt": Operation("Name this key's soft prompt", {"value": str}),
    "PUT /api/v1/config/soft_prompt": Operation("Choose this key's soft prompt", dict, SoftPromptBody, {"value": ""}),
}
_SUCCESS, _SQL = named("Success"), {"lora_name": "sql"}
_ADMIN = {
    "POST /v1/lora/load": Operation("Load a LoRA", _SUCCESS, NamedPath, {"name": "poet", "path": "./poet"}),
    "DELETE /v1/lora/unload": Operation("Unload a LoRA", _SUCCESS, query={"lora_name": str}),
    "POST /v1/soft_prompt/load": Operation("Load a soft prompt", _SUCCESS, NamedPath, {"name": "wry", "path": "./wry"}),
    "DELETE /v1/soft_prompt/unload": Operation("Unload a soft prompt", _SUCCESS, query={"soft_prompt_name": str}),
    "POST /v1/load_lora_adapter": Operation(
        "Load a LoRA, as vLLM does", body=LoraLoad, example=_SQL | {"lora_path": "./sql"}, text="text/plain"
    ),
    "POST /v1/unload_lora_adapter": Operation(
        "Unload a LoRA, as vLLM does", body=LoraName, example=_SQL, text="text/plain"
    ),
    "POST /v1/model/load": Operation("Load a model", _SUCCESS, example={"model": "./model"}, takes_file=True),
    "DELETE /v1/model/unload": Operation("Unload the model", _SUCCESS),
}
_SERVER = {
    "GET /health": Operation("Tell whether requests are served"),
    "GET /health/ready": Operation("Tell whether requests are served"),
    "GET /health/live": Operation("Tell whether this frontend answers"),
    "GET /version": Operation("Tell the version", {"version": str}),
    "GET /.well-known/serviceinfo": Operation("List the APIs", {"version": str, "software": dict, "api": dict}),
    "GET /metrics": Operation("Give the metrics to Prometheus", text="text/plain"),
    "GET /openapi.json": Operation("Give this document", dict),
    "GET /playground/model": Operation(
        "Describe a model to the playground", {"name": str, "choices": [str], "context": int}, query={"name?": str}
    ),
    **{f"GET {path}": Operation("A playground file", text=MEDIA_TYPES[file.suffix]) for path, file in FILES.items()},
}

ADMIN = "Admin"
GROUPS = {
    "OpenAI": Group("Error", _OPENAI),
    "Responses": Group("Error", _RESPONSES),
    "Anthropic": Group("AnthropicError", _ANTHROPIC),
    "Embeddings": Group("Error", {f"POST {path}": replace(_POOLING[kind], body=kind) for path, kind in BODIES.items()}),
    "Kobold": Group("KoboldError", _KOBOLD | {key.replace("/v1/", "/latest/"): one for key, one in _KOBOLD.items()}),
    ADMIN: Group("AdminError", _ADMIN),
    "Server": Group("Error", _SERVER),
}
