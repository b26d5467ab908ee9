"""A workbook's fields are read as the workbook displays them."""

from datetime import date, datetime, time, timedelta

import pytest
from openpyxl import Workbook

from cutline.datasets.read import read_dataset


def read_sample(tmp_path, value, number_format):
    book = Workbook()
    book.active.append(["image", "field"])
    book.active.append([1234, value])
    book.active["A2"].number_format, book.active["B2"].number_format = "#,##0.00", number_format
    book.save(tmp_path / "a.xlsx")
    return read_dataset(tmp_path / "a.xlsx", require_texts=False).samples[0]


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.2, "0%", "20%"),
        (0.1255, "0.0%", "12.6%"),
        (0.1 + 0.2, "General", "0.3"),
        (1.5, "@", "1.5"),
        (19.9, "0.00", "19.90"),
        (2.5, "0", "3"),
        (2.5, "0.0#", "2.5"),
        (7, "000", "007"),
        (5550123, r"000\-0000", "555-0123"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (1234.5, r"#,##0.00\ [$€-407]", "1,234.50 €"),
        (-5, "0.00_);[Red](0.00)", "(5.00)"),
        (0, '_("$"* #,##0.00_);_("$"* (#,##0.00);_("$"* "-"??_)', "$-"),
        (45, '0" cm, 5%"', "45 cm, 5%"),
        (1500000, '0.0,,"M"', "1.5M"),
        (12345, "0.00E+00", "1.23E+04"),
        (10.5, "# ?/?", "10 1/2"),
        (0.375, "# ?/8", "3/8"),
        (50, "[<100]0.0;0", "50"),
        (date(2024, 3, 5), "yyyy-mm-dd", "2024-03-05"),
        (date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (date(2024, 3, 5), r"DD\.MM\.YYYY", "05.03.2024"),
        (date(2024, 3, 5), "[$-409]dddd, mmmm d, yyyy;@", "Tuesday, March 5, 2024"),
        (datetime(2024, 3, 5, 14, 7), "m/d/yyyy h:mm AM/PM", "3/5/2024 2:07 PM"),
        (time(0, 7, 9), "h:mm:ss", "0:07:09"),
        (time(0, 7, 9), "mm:ss", "07:09"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
        ("20%", "0.00", "20%"),
    ],
)
def test_a_field_follows_its_number_format(tmp_path, value, number_format, expected):
    assert read_sample(tmp_path, value, number_format).fields["field"] == expected


def test_a_numeric_image_name_is_not_formatted(tmp_path):
    assert read_sample(tmp_path, 1, "0").name == "1234"
