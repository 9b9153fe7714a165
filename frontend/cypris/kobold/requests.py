"""From a Kobold body to the internal request."""

from functools import partial

from msgspec.structs import replace

from cypris.bodies.decoding import Json, parse
from cypris.bodies.lowering import lower
from cypris.bodies.switches import without_idle
from cypris.bodies.unsupported import refuse_unsupported
from cypris.errors import BadRequestError
from cypris.generation import GenerationRequest
from cypris.images.pictures import Picture
from cypris.kobold.order import moves_top_k, stage_names, whole_order
from cypris.kobold.schema import LACKING, SPELLINGS, GenerateBody, ImagesBody
from cypris.served_model import ServedModel
from cypris.text.prompt import Prompt
from cypris_proto.sampling import MAX_TEMPERATURE

KNOWN = set(GenerateBody.__struct_fields__) - {"model", "max_tokens"}

# KoboldCpp runs mirostat in place of these, so clients leave them on beside it.
REPLACED_BY_MIROSTAT = {"top_k": 0, "top_p": 1, "top_a": 0, "min_p": 0, "tfs": 1, "typical_p": 1, "xtc_probability": 0}


def kobold_pictures(sent: Json, model: ServedModel) -> tuple[list[Picture], str]:
    """And their salt."""
    if not sent.get("images"):
        return [], ""
    if not model.abilities.images:
        raise BadRequestError("images", f"{model.abilities.why_no_images}; leave them out")
    body = parse({name: sent[name] for name in ("images", "cache_salt") if name in sent}, ImagesBody)
    model.prompts.check_image_count(len(body.images), "images")
    return [Picture.of_base64(data, f"images[{index}]") for index, data in enumerate(body.images)], body.cache_salt


def kobold_request(sent: Json, model: ServedModel, pictures: list[Picture]) -> tuple[GenerationRequest, str, list[str]]:
    """Also returns the `genkey`, and the names of the fields that are ignored."""
    refuse_unsupported(sent)
    for name in filter(sent.get, LACKING):
        raise BadRequestError(name, "this release does not support it; leave it out or switch it off")
    sent_as = {name: name for name in KNOWN.intersection(sent)}
    sent_as |= {ours: theirs for theirs, ours in SPELLINGS.items() if theirs in sent}
    fields = {ours: sent[theirs] for ours, theirs in sent_as.items()}
    replaced = REPLACED_BY_MIROSTAT if fields.get("mirostat_mode") else {}
    fields, understood = without_idle(fields | replaced, GenerateBody)
    try:
        body = parse(fields, GenerateBody)
        prompt, max_tokens = _fit(body, model, pictures)
        request = lower(_in_shared_terms(body, model), model, [prompt], "prompt", max_tokens=max_tokens)
    except BadRequestError as error:
        raise _respelled(error, sent_as) from None
    used = {theirs for ours, theirs in sent_as.items() if ours in understood and ours not in replaced}
    if moves_top_k(whole_order(body.sampler_order), request.sampling):
        used.remove("sampler_order")
    return request, body.genkey, [name for name in sent if name not in used and name not in (*LACKING, "images")]


def _respelled(error: BadRequestError, sent_as: dict[str, str]) -> BadRequestError:
    name, bracket, rest = (error.field or "").partition("[")
    if name not in sent_as:
        return error
    return BadRequestError(sent_as[name] + bracket + rest, error.problem, error.code)


def _in_shared_terms(body: GenerateBody, model: ServedModel) -> GenerateBody:
    def setting(name: str) -> float:
        asked: float | None = getattr(body, name)
        return model.sampling_defaults.get(name, 1.0) if asked is None else asked

    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    shared = replace(
        body,
        stop=[*filter(None, stops), *["\n"] * body.singleline],
        include_stop_str_in_output=body.include_stop_str_in_output or not body.trim_stop,
        skip_special_tokens=body.skip_special_tokens and not body.render_special,
        sampler_order=stage_names(whole_order(body.sampler_order), setting("top_p")),
    )
    if body.dynatemp_range > 0:
        shared.dynatemp_min = max(setting("temperature") - body.dynatemp_range, 0)
        shared.dynatemp_max = min(setting("temperature") + body.dynatemp_range, MAX_TEMPERATURE)
        shared.temperature = None  # Even 0 is only the middle of the range.
    if body.use_default_badwordsids:
        shared.ban_eos_token, shared.banned_strings = True, [*body.banned_strings, "[", "]"]
    return shared


def _fit(body: GenerateBody, model: ServedModel, pictures: list[Picture]) -> tuple[Prompt, int]:
    """The prompt's last tokens, after its BOS, images and memory, and how many may follow them."""
    images = [picture.processed for picture in pictures]
    encode = partial(model.prompts.from_text_and_images, images=images, add_bos=body.adds_bos(True), placeholders=False)

    if body.max_context_length and body.max_length > body.max_context_length:
        raise BadRequestError("max_length", f"{body.max_length} is more than max_context_length")
    context = min(body.max_context_length or model.max_model_len, model.max_model_len)
    room = context - body.max_length
    if room < 2:  # A client's default length can be a small model's whole context. The output gives way.
        room = max(2, context // 2)
    prompt = encode(body.memory + body.prompt)
    if not prompt.tokens:  # Without a BOS, a text starts after an end.
        prompt = Prompt(model.end_tokens[:1])
    if (surplus := len(prompt.tokens) - room) > 0:
        head = encode(body.memory, open_ended=True).tokens
        if len(head) >= room:  # Memory that leaves no room is cut like the rest.
            head = encode("", open_ended=True).tokens
        if len(head) >= room:
            raise BadRequestError("images", f"their {len(head)} tokens leave no room for the prompt, of {room}")
        prompt = prompt.without(len(head), len(head) + surplus)
        prompt.tokens[: len(head)] = head  # The memory's last token may have merged with the prompt's first.
    return prompt, max(1, min(body.max_length, context - len(prompt.tokens)))
