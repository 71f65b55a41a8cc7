"""llguidance's grammars for `response_format`, and for a tool call that a request demands."""

import json
from typing import Any

from llguidance import LLMatcher

from fusewright.errors import first_line
from fusewright.integrations.serve.protocol import ChatRequest, ResponseFormat, refusal
from fusewright.integrations.serve.vocabulary import Vocabulary

# A model that may write any amount of whitespace can go on with it for ever. It replaces a client's options.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def for_format(asked: ResponseFormat, vocabulary: Vocabulary) -> str | None:
    if asked.type == "text":
        return None
    if asked.type == "json_schema" and asked.json_schema is None:
        raise refusal("response_format", "json_schema is missing")
    schema = asked.json_schema.definition if asked.json_schema and asked.type == "json_schema" else None
    return _checked(f"start: {_json(schema)}", vocabulary, "response_format")


def for_call(request: ChatRequest, vocabulary: Vocabulary) -> str | None:
    """`{"name": ..., "arguments": ...}`"""
    if (choice := request.tool_choice) in ("auto", "none"):
        return None
    functions = [tool.function for tool in request.tools]
    functions = (
        functions
        if isinstance(choice, str)
        else [own for own in functions if own.name == choice.function.name]
    )
    if not functions:
        raise refusal("tool_choice", "tools holds no such tool")
    starts = (json.dumps(f'{{"name": "{own.name}", "arguments": ') for own in functions)
    calls = (f'{start} {_json(own.parameters)} "}}"' for start, own in zip(starts, functions, strict=True))
    return _checked(f"start: {' | '.join(calls)}", vocabulary, "tools")


def require_bytes(vocabulary: Vocabulary, param: str) -> None:
    try:
        vocabulary.bytes_of(0)
    except ValueError as error:
        raise refusal(param, f"the bytes of this model's tokens are not known: {first_line(error)}") from None


def _json(schema: dict[str, Any] | None) -> str:
    return f"%json {json.dumps((schema or {'type': 'object'}) | _OPTIONS)}"


def _checked(lark: str, vocabulary: Vocabulary, param: str) -> str:
    require_bytes(vocabulary, param)
    if not vocabulary.stop_tokens:
        raise refusal(param, "the model has no token that ends an answer")
    grammar = LLMatcher.grammar_from_lark(lark)
    if error := LLMatcher.validate_grammar(grammar, vocabulary.guided):
        raise refusal(param, f"the schema cannot be used: {error.strip().splitlines()[0][:300]}")
    return grammar
