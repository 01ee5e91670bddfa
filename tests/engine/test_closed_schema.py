import pytest

from ttft.engine.closed_schema import closed

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}}
CLOSED = PLACE | {"additionalProperties": False}


def test_objects_are_closed_at_any_depth():
    def holding(place):
        return {"$defs": {"place": place}, "anyOf": [{"type": "array", "items": place}, place]}

    assert closed(holding(PLACE)) == holding(CLOSED)
    assert "additionalProperties" not in PLACE


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"const": PLACE},
        PLACE | {"additionalProperties": True},
        PLACE | {"required": ["country"]},
        PLACE | {"minProperties": 2},
        PLACE | {"anyOf": [{"properties": {"country": {}}, "required": ["country"]}]},
        {"allOf": [PLACE, {"properties": {"country": {}}}]},
    ],
)
def test_a_schema_that_needs_other_keys_stays_open(schema):
    assert closed(schema) == schema
