import csv
import io

import pytest

from cutline.annotations.ratings import CRITERIA, Rating
from cutline.metrics.agreement import compute_ordinal_alpha
from cutline.server.services.rating import MeanScore, summarize_ratings
from tests.serving import copy_uncaptioned_images


def fetch_batch(client, rater, systems=("model-1", "human")):
    return client.request_json("/app/ratings/items", {"rater": rater, "systems": systems})


def save_score(client, item, score):
    body = {"scores": dict.fromkeys(CRITERIA, score), "base_scores": item["scores"]}
    return client.post(f"/app/ratings/items/{item['token']}", json=body)


def rate_all_items(client, rater, get_score):
    """Rate items until none remain, and return them."""
    rated_items = []
    while items := fetch_batch(client, rater)["items"]:
        for item in items:
            save_score(client, item, get_score(item["caption"])).raise_for_status()
        rated_items += items
    return rated_items


def create_ratings(rows, compared_models):
    """Each row is (image, model, rater, score)."""
    return [
        Rating(image, image, model, f"By {model}", rater, criterion, score, frozenset(compared_models))
        for image, model, rater, score in rows
        for criterion in CRITERIA
    ]


def test_ordinal_alpha_matches_its_pairwise_definition():
    units = [[1, 1, 2], [2, 2], [5, 4, 4, 3], [3], [1, 5], [3, 3, 3]]
    values = [score for unit in units if len(unit) > 1 for score in unit]

    def compute_disagreement(scores):
        def compute_distance(low, high):
            return (sum(low <= value <= high for value in values) - (values.count(low) + values.count(high)) / 2) ** 2

        return sum(compute_distance(*sorted((a, b))) for a in scores for b in scores) / (len(scores) - 1)

    expected = 1 - sum(compute_disagreement(unit) for unit in units if len(unit) > 1) / compute_disagreement(values)
    assert compute_ordinal_alpha(units) == pytest.approx(expected)
    assert (
        compute_ordinal_alpha([[1, 1], [4, 4]]),
        compute_ordinal_alpha([[1], [4]]),
        compute_ordinal_alpha([[3, 3]]),
    ) == (1, None, None)


def test_image_counts_once_regardless_of_rater_count():
    rows = [("a", "m", "Ann", 1), ("a", "m", "Bo", 1), ("a", "m", "Cy", 1), ("b", "m", "ANN", 5)]
    summary = summarize_ratings(create_ratings(rows, ["m"]))
    [comparison] = summary.comparisons
    assert (comparison.image_count, comparison.means["m"]["logic"]) == (2, MeanScore(3, (1, 5)))
    assert (summary.rater_count, summary.shared_caption_count) == (3, 1)


def test_each_comparison_has_means_over_the_same_images_and_raters():
    base, first, second = "Default model (aaaaaa)", "Round 1 (bbbbbb)", "Round 1 (cccccc)"
    ratings = create_ratings([("a", base, "Ann", 1), ("a", first, "Ann", 2)], [base, first])
    incomplete_rows = [("b", base, "Bo", 1), ("c", second, "Ann", 1)]
    ratings += create_ratings([("b", base, "Ann", 4), ("b", second, "Ann", 5), *incomplete_rows], [base, second])
    assert [
        {label: means["logic"].mean for label, means in comparison.means.items()}
        for comparison in summarize_ratings(ratings).comparisons
    ] == [{"Default model": 4, second: 5}, {"Default model": 1, first: 2}]


def test_returning_rater_gets_only_images_whose_captions_are_all_unseen(client, image_directory):
    for name, row in client.get_rows().items():
        client.edit_caption(row, f"Human {name}")
    image_order = [item["caption"] for item in fetch_batch(client, "Ann", ["human"])["items"]]
    for item in fetch_batch(client, "Ann", ["human"])["items"][:3]:
        save_score(client, item, 3).raise_for_status()

    batch = fetch_batch(client, " ANN ")
    captions = [item["caption"] for item in batch["items"]]
    assert [caption for caption in captions if caption.startswith("Human")] == image_order[3:]
    assert (len(captions), batch["excluded_image_count"], batch["rated_items"]) == (10, 3, [])

    save_score(client, batch["items"][0], 4).raise_for_status()  # The image's other caption must still be offered.
    resumed_batch = fetch_batch(client, "ann")
    assert sorted(item["caption"] for item in resumed_batch["items"]) == sorted(captions[1:])
    assert [item["caption"] for item in resumed_batch["rated_items"]] == captions[:1]
    # A retry is idempotent, but a different score must be based on the stored one.
    assert [save_score(client, batch["items"][0], score).status_code for score in (4, 1)] == [200, 409]
    assert save_score(client, resumed_batch["rated_items"][0], 1).status_code == 200


def test_rating_is_blind_excludes_training_images_and_survives_a_directory_move(serve, squares_table, tmp_path):
    image_directory = copy_uncaptioned_images(
        squares_table, tmp_path / "photos", 20
    )  # The last four are training images.
    for number in (*range(2, 11), 20):
        (image_directory / f"{number:03}.txt").write_text(f"=Image {number}")
    (image_directory / "001.txt").write_text("A red square on white.")  # Identical to the model's caption.
    with serve(image_directory) as client:
        items = rate_all_items(client.wait_for_tasks(), "Ann", lambda caption: 5 if caption.startswith("=") else 2)
        assert {key for item in items for key in item} == {"token", "caption", "scores"}
        assert len(items) == 19 and "=Image 20" not in {item["caption"] for item in items}
        second_items = rate_all_items(client, "@Bo", lambda caption: 4 if caption.startswith("=") else 2)
        assert sorted(item["caption"] for item in items) == sorted(item["caption"] for item in second_items)
        orders = [tuple(item["caption"] for item in fetch_batch(client, rater)["items"]) for rater in "CCCDEFG"]
        assert len(set(orders[:3])) == 1 < len(set(orders))
        assert save_score(client, items[0], 9).status_code == 400
        summary = client.request_json("/app/ratings/results")
        [comparison] = summary["comparisons"]
        means = {label: criteria["logic"]["mean"] for label, criteria in comparison["means"].items()}
        assert (means.pop("Human captions"), *means.values()) == (4.25, 2)
        assert (summary["rater_count"], summary["shared_caption_count"]) == (2, 19) and 0.5 < summary["agreement"][
            "logic"
        ] < 1
        header, *rows = csv.reader(io.StringIO(client.get("/app/ratings/ratings.csv").content.decode()))
        assert header[0] == "\ufeffimage"
        assert len(rows) == 40 and not any(cell.startswith(("=", "@")) for row in rows for cell in row)
    with serve(image_directory.rename(tmp_path / "moved")) as client:
        assert client.wait_for_tasks().request_json("/app/ratings/results") == summary
    with serve(copy_uncaptioned_images(squares_table, tmp_path / "other", 1)) as client:
        (tmp_path / "other" / "001.png").write_bytes((squares_table.parent / "030.png").read_bytes())
        client.wait_for_tasks().request_json("/app/rescan", {})
        assert client.wait_for_tasks().request_json("/app/ratings/results")["comparisons"] == []
