"""The command `inspect`."""

from dataclasses import asdict

import cutline
from cutline.cli.options import DATA, Data, Json, Overwrite, print_json


def inspect(
    data: list[str],
    /,
    *,
    out: str | None = None,
    overwrite: Overwrite = False,
    json: Json = False,
    data_options: Data = DATA,
) -> int:
    """Show how a dataset is read, and list its problems.

    Args:
        data: Images, directories and annotation files.
        out: A .jsonl or .csv file that receives the parsed dataset.
    """
    report = cutline.inspect(data, out=out, overwrite=overwrite, **asdict(data_options))
    print_json(report.to_json()) if json else print(report)
    return 1 if any(problem.is_failure for problem in report.problems) else 0
