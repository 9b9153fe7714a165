"""Fields that other servers honour and this one does not.

Ignoring one would give a wrong answer with a success status, so each is refused unless it is switched
off: UIs send every sampler on every request.
"""

from typing import Any

from cypris.errors import BadRequestError

_EMPTY: tuple[Any, ...] = (0, "", [], {})  # 0 equals False.

_OFF_WHEN_EMPTY = """
    allowed_token_ids bad_words banned_phrases banned_strings chat_template continue_final_message custom_token_bans
    dry_multiplier dynatemp_max dynatemp_min epsilon_cutoff eta_cutoff functions guided_choice guided_grammar
    guided_json guided_regex min_tokens mirostat_mode no_repeat_ngram_size nsigma sampler_order sampler_priority skew
    smoothing_factor structured_outputs suffix token_ban_ranges tools top_a use_beam_search xtc_probability
"""

OFF_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_OFF_WHEN_EMPTY.split(), _EMPTY),
    "tfs": (1,),
    "typical_p": (1,),
    "prompt_logprobs": (),
    "response_format": ({}, {"type": "text"}),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
}


def refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name == "tools" and fields.get("tool_choice") == "none":
            continue
        if name in OFF_VALUES and value not in OFF_VALUES[name]:
            raise BadRequestError(name, "this release does not support it; leave it out or switch it off")
