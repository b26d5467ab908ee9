"""An explanation's JSON. Only users' programs read it, so each stored key must keep its meaning."""

import json
from pathlib import Path

import numpy as np

import cutline


def assert_contains(actual, expected):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, float):
        np.testing.assert_allclose(actual, expected, atol=0.01)
    else:
        assert actual == expected


def test_a_new_explanation_has_the_keys_and_values_of_a_stored_one(extract_sample):
    extract_sample("adapt-2")
    extract_sample("explanation-1")
    cutline.explain("images/009.png", model="model", text="red white", out="new.json")
    assert_contains(json.loads(Path("new.json").read_bytes()), json.loads(Path("explanation.json").read_bytes()))
