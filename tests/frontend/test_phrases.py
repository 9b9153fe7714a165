"""Banned phrases are found in any tokens that spell them."""

import random

from cypris.text.phrases import BannedPhrases, Hit, Progress


def first_hit(phrases, tokens):
    progress = Progress()
    for index, token in enumerate(tokens):
        progress = phrases.step(progress, token, skip_special=True)
        if token in phrases.tokens or isinstance(progress, Hit):
            return index
    return None


def spellings(vocabulary, text):
    """Every way to write the text in tokens."""
    if not text:
        yield []
    for end in range(1, len(text) + 1):
        for token in vocabulary.spelled(text[:end]):
            yield from ([token, *rest] for rest in spellings(vocabulary, text[end:]))


def test_a_string_is_found_at_the_token_that_completes_it(ours):
    rng, vocabulary = random.Random(0), ours.vocabulary
    pieces = [b"t", b"h", b"e", b" ", b"th", b" the", b"\xc3", b"\xa9"]
    pool = [token for piece in pieces for token in vocabulary.spelled(piece)] + [min(vocabulary.special)]
    for _ in range(20):
        strings = tuple("".join(rng.choices("the é", k=rng.randint(2, 3))) for _ in range(3))
        phrases = BannedPhrases(vocabulary, strings, ())
        for _ in range(50):
            tokens, text, expected = rng.choices(pool, k=12), b"", None
            for index, token in enumerate(tokens):
                text += b"" if token in vocabulary.special else vocabulary[token]
                if any(string.encode() in text for string in strings):
                    expected = index
                    break
            assert first_hit(phrases, tokens) == expected


def test_no_spelling_of_a_bad_word_passes_but_longer_tokens_do(ours):
    phrases = BannedPhrases(ours.vocabulary, (), ("he", "thé"))
    ways = [way for word in ("he", " he", "thé", " thé") for way in spellings(ours.vocabulary, word.encode())]
    assert len(ways) > 8 and all(first_hit(phrases, way) == len(way) - 1 for way in ways)
    assert first_hit(phrases, list(ours.vocabulary.spelled(b" the"))) is None
