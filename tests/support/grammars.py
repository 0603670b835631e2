"""Compiles grammars for the tiny tokenizer, and follows a text through them without a model."""

import numpy as np

from kvboost_triton.options import RequestOptions
from kvboost_triton.text.grammar import Compiler, Guide
from kvboost_triton.text.layouts import AnswerLayout, JsonValue
from tests.support import tiny

END = 257


def compiler():
    return Compiler(tiny.TOKENIZER, len(tiny.TOKENIZER), None)


def lenient(schema):
    return Guide(AnswerLayout(JsonValue(schema, strict=False)))


def constraint(given, using=None, **options):
    return (using or compiler()).compile(RequestOptions(json_schema=given, **options), [END], None, False)


def follows(held, text):
    """Return whether a constraint allows this text, and the end after it."""
    for token in [*tiny.TOKENIZER.encode(text, add_special_tokens=False), END]:
        mask = held.mask()
        if mask is not None and not np.unpackbits(mask.view(np.uint8), bitorder="little")[token]:
            return False
        held.advance(token)
    return True


def allowed(given, *texts):
    """Return whether a schema or a guide allows each of these answers."""
    using = compiler()
    return [follows(constraint(given, using), text) for text in texts]
