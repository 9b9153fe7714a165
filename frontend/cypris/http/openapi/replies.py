"""The shapes of replies, in the notation of `schema_of`. A reply may have more members than these."""

from typing import Any

from cypris.http.openapi.shapes import named

_HEAD = {"id": str, "created": int, "model": str}
_ERROR = {"message": str, "type": str, "param": (str, None), "code": (str, None)}
_CHOICE = {"index": int, "logprobs": (dict, None), "finish_reason": (str, None), "stop_reason?": (str, int, None)}
_CALL = {"id": str, "type": ("function", "custom"), "function?": {"name": str, "arguments": str}, "custom?": dict}
_MESSAGE = {"role": str, "content": (str, None), "reasoning_content?": (str, None), "tool_calls?": [_CALL]}
_POOLED = _HEAD | {"object": "list", "usage": {"prompt_tokens": int, "total_tokens": int, "truncated_inputs": int}}
_FINISH = (("stop", "length"), None)

REPLIES: dict[str, Any] = {
    "Error": {"error": _ERROR},
    "AdminError": {"error": _ERROR, "status?": "error", "message?": str},
    "AnthropicError": {"type": "error", "error": {"type": str, "message": str}},
    "KoboldError": {"error": _ERROR, "detail": {"msg": str, "type": str}},
    "Usage": {
        "prompt_tokens": int,
        "completion_tokens": int,
        "total_tokens": int,
        "prompt_tokens_details": {"cached_tokens": int},
        "completion_tokens_details?": {"reasoning_tokens": int},
    },
    "Model": {
        "id": str,
        "object": "model",
        "created": int,
        "owned_by": str,
        "root": str,
        "parent": (str, None),
        "max_model_len": int,
    },
    "Completion": _HEAD | {"object": "text_completion", "choices": [_CHOICE | {"text": str}], "usage?": named("Usage")},
    "ChatCompletion": _HEAD
    | {"object": "chat.completion", "choices": [_CHOICE | {"message": _MESSAGE}], "usage": named("Usage")},
    "ChatChunk": _HEAD
    | {"object": "chat.completion.chunk", "choices": [_CHOICE | {"delta": dict}], "usage?": named("Usage")},
    "Tokens": {"tokens": [int], "count": int, "max_model_len": int},
    "AnthropicMessage": {
        "id": str,
        "type": "message",
        "role": "assistant",
        "model": str,
        "content": [{"type": ("text", "thinking", "tool_use"), "text?": str, "thinking?": str, "input?": dict}],
        "stop_reason": ("end_turn", "max_tokens", "stop_sequence", "tool_use"),
        "stop_sequence": (str, None),
        "usage": {"input_tokens": int, "cache_read_input_tokens": int, "output_tokens": int},
    },
    "Response": {
        "id": str,
        "object": "response",
        "created_at": int,
        "model": str,
        "status": ("completed", "incomplete"),
        "output": [{"id": str, "type": ("message", "reasoning", "function_call", "custom_tool_call"), "status": str}],
        "usage": {"input_tokens": int, "output_tokens": int, "total_tokens": int},
    },
    "NamedEvent": {"type": str},
    "KoboldResults": {"results": [{"text": str, "finish_reason?": _FINISH}]},
    "KoboldToken": {"token": str, "finish_reason": _FINISH},
    "Embeddings": _POOLED | {"data": [{"object": "embedding", "index": int, "embedding": ([float], str)}]},
    "Scores": _POOLED | {"data": [{"object": "score", "index": int, "score": (float, [float])}]},
    "Ranking": _POOLED | {"results": [{"index": int, "relevance_score": float, "document?": {"text": str}}]},
    "Success": {"status": "success", "message?": str},
}
