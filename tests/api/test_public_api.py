import inspect
import pydoc

import numpy as np
import pytest

import cutline

REFERENCES = [["A red chair.", "The chair is red."], ["A dog runs on grass."], ["Two cups of tea."]]
TEXTS = ["A red chair.", "A dog sleeps.", "Tea."]


@pytest.mark.parametrize("name", ["caption", "evaluate", "train", "score", "inspect", "Model.caption"])
def test_every_parameter_is_typed_and_documented(name):
    function = pydoc.locate(f"cutline.{name}")
    parameters = {key: value for key, value in inspect.signature(function).parameters.items() if key != "self"}
    assert parameters["text_column"].kind is inspect.Parameter.KEYWORD_ONLY
    assert (parameters["download"].default, parameters["download"].annotation) == (False, bool)
    for key, parameter in parameters.items():
        assert parameter.annotation is not parameter.empty
        assert function.__doc__.count(f"\n    {key}: ") == 1


def test_the_method_takes_the_functions_parameters_except_the_model():
    function, method = (
        list(inspect.signature(callable_).parameters) for callable_ in (cutline.caption, cutline.Model.caption)
    )
    assert function[:2] == ["data", "model"]
    assert method == ["self", "data", *function[2:]]


def test_an_unknown_keyword_names_the_function():
    with pytest.raises(TypeError, match=r"^caption\(\) got an unexpected keyword argument 'beams'"):
        cutline.caption([], beams=3)


def test_every_public_name_resolves():
    assert [getattr(cutline, name).__name__ for name in cutline.__all__] == cutline.__all__
    assert {"Caption", "Captions", "Scores", "Hits", "Explanation"} <= set(dir(cutline))


@pytest.mark.parametrize("name", sorted(set(cutline.__all__) - {"CutlineError"}))
def test_every_public_name_has_a_signature_and_a_docstring(name):
    value = getattr(cutline, name)
    assert inspect.signature(value).parameters
    assert not value.__doc__.startswith(f"{name}(")  # The docstring that a dataclass generates.


def test_score_gives_the_same_for_mappings_parallel_lists_and_results():
    names = ["a.jpg", "b.jpg", "c.jpg"]
    references = dict(zip(names, REFERENCES, strict=True))
    results = [cutline.Caption(name, text, 0.5, name) for name, text in zip(names, TEXTS, strict=True)]
    expected = cutline.score(dict(zip(names, TEXTS, strict=True)), references, metrics="bleu_1,cider")
    assert isinstance(expected, cutline.Scores) and 0 < expected.bleu_1 < 100
    arrays = np.array(TEXTS), np.array(REFERENCES, dtype=object)
    for inputs in ((TEXTS, REFERENCES), arrays, (results, REFERENCES), (results[::-1], references)):
        assert cutline.score(*inputs, metrics="bleu_1,cider").values == pytest.approx(expected.values)
    assert cutline.score(TEXTS, REFERENCES, against=results, metrics="bleu_1").against["bleu_1"].difference == 0


def test_a_failed_result_is_reported_as_missing_without_shifting_the_others():
    results = [
        cutline.Caption("a", "", 0, "a", "unreadable"),
        *(cutline.Caption(r[0], r[0], 1, 0) for r in REFERENCES[1:]),
    ]
    scores = cutline.score(results, REFERENCES, metrics="bleu_1")
    assert scores.missing == ("a",) and scores.bleu_1 == pytest.approx(100)


def test_lists_that_cannot_be_aligned_are_rejected():
    with pytest.raises(cutline.CutlineError, match="list of 3, so `candidates` must be a list of that length"):
        cutline.score(TEXTS[:2], REFERENCES)
    with pytest.raises(cutline.CutlineError, match="has no ids"):
        cutline.score(TEXTS, dict(enumerate(REFERENCES)))
