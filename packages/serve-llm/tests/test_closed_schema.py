"""A closed schema takes what was declared and nothing else, as the jsonschema package judges."""

import jsonschema
import pytest

from rankwise.serve._frontend.closed_schema import closed
from rankwise.serve._frontend.grammars import CPU_SECONDS, grammar_of, problem_with
from rankwise.serve._params import StructuredOutputsParams

A, B = ({"properties": {name: {"type": "integer"}}, "required": [name]} for name in "ab")
REF = {"$ref": "#/$defs/A"}
TREE = {"properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}}
BOTH_WAYS = {"properties": {"p": REF, "q": {"allOf": [REF, B]}}, "$defs": {"A": A}}
CASES = [
    (A, {"a": 1}, {"a": 1, "z": 1}),
    ({**A, "required": ["a", "b"]}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}),
    ({"properties": {"p": {"items": A}}}, {"p": [{"a": 1}]}, {"p": [{"a": 1, "z": 1}]}),
    ({"properties": {"p": REF}, "$defs": {"A": A}}, {"p": {"a": 1}}, {"p": {"a": 1, "z": 1}}),
    ({"anyOf": [A, B]}, {"b": 1}, {"b": 1, "z": 1}),
    ({"allOf": [REF, B], "$defs": {"A": A}}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}),
    ({**A, "anyOf": [B]}, {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}),
    (BOTH_WAYS, {"p": {"a": 1}, "q": {"a": 1, "b": 1}}, {"p": {"a": 1, "b": 1}}),
    (TREE, {"kids": [{"kids": []}]}, {"kids": [{"z": 1}]}),
    ({"properties": {"p": {"type": "object"}}}, {"p": {"any": 1}}, {"z": 1}),
    ({**A, "additionalProperties": {"const": 1}}, {"a": 1, "z": 1}, {"a": 1, "z": 2}),
    ({"properties": {"p": {"const": A}}}, {"p": A}, {"z": 1}),
]


@pytest.mark.parametrize(("schema", "declared", "invented"), CASES)
def test_only_declared_properties_pass(schema, declared, invented):
    validator = jsonschema.Draft202012Validator(closed(schema))
    assert validator.is_valid(declared)
    assert not validator.is_valid(invented)
    form = StructuredOutputsParams(json=schema, disable_additional_properties=True)
    assert problem_with(grammar_of(form, "tools"), CPU_SECONDS) is None


MANY = [str(i) for i in range(3000)]
EACH_REFERS = {name: {**B, **REF} for name in MANY}


@pytest.mark.parametrize(
    "definitions",
    [
        {name: {**A, "$ref": f"#/$defs/{int(name) + 1}"} for name in MANY},
        {"A": {"properties": dict.fromkeys(MANY, True)}, **EACH_REFERS},
        {"A": {"required": MANY}, **EACH_REFERS},
        {"A": {"anyOf": [True] * 3000}, **EACH_REFERS},
    ],
)
def test_many_schemas_that_combine_one_large_one_are_refused(definitions):
    with pytest.raises(ValueError, match="combines too many"):
        closed({"$defs": definitions})
