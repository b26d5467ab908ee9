import pytest

from cutline.media.failures import map_each_success, map_successes, track_successes, zip_results
from cutline.media.images import PictureError

FIRST_ERROR, SECOND_ERROR = PictureError("first"), PictureError("second")


def test_a_batch_function_receives_only_the_values_and_failures_keep_their_indices():
    batches = []
    results = map_successes(lambda batch: batches.append(batch) or [-value for value in batch], [1, FIRST_ERROR, 2])
    assert batches == [[1, 2]]  # Before the results are consumed, so that inference overlaps with the caller.
    assert list(results) == [-1, FIRST_ERROR, -2]


def test_a_batch_function_is_not_called_without_values():
    assert list(map_successes(pytest.fail, [FIRST_ERROR, SECOND_ERROR])) == [FIRST_ERROR, SECOND_ERROR]


def test_closing_a_stage_closes_its_source():
    source = (result for result in [FIRST_ERROR, 1, 2])
    stage = map_each_success(str, source)
    assert [next(stage), next(stage)] == [FIRST_ERROR, "1"]
    stage.close()
    assert list(source) == []


def test_zip_results_returns_the_failure_of_the_earliest_stage():
    results = zip_results([1, 2, FIRST_ERROR], ["a", SECOND_ERROR, SECOND_ERROR])
    assert list(results) == [(1, "a"), SECOND_ERROR, FIRST_ERROR]


def test_failures_are_reported_with_their_items():
    failures, results = {}, (result for result in [1, FIRST_ERROR, 3])
    assert list(track_successes("Encoding", "abc", results, failures.__setitem__)) == [("a", 1), ("c", 3)]
    assert failures == {"b": FIRST_ERROR}
