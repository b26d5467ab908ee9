"""The rows, printed as Markdown and saved as they finish."""

import json
from dataclasses import asdict
from pathlib import Path

HEADINGS = "Feature", "Input", "Interface", "Seconds", "GB", "Quality", "Peer", "Seconds", "GB", "Quality", "Ratio"


class Table:
    def __init__(self, name):
        self.name = name
        self.write_line("")
        self.write_row(HEADINGS)
        self.write_line("|---" * len(HEADINGS) + "|")

    def write_line(self, text):
        print(text, flush=True)
        self._append(".md", text)

    def write_row(self, texts):
        self.write_line("| " + " | ".join(text.replace("|", "/") for text in texts) + " |")

    def add_result(self, feature, size, interface, measurement, peer="", peer_measurement=None):
        """`measurement` is None where the feature has no such interface."""
        ratio = ""
        if measurement and peer_measurement and measurement.seconds and peer_measurement.seconds:
            ratio = f"{peer_measurement.seconds / measurement.seconds:.2f}×"  # noqa: RUF001
            if peer_measurement.encoding_seconds:
                ratio += f"; {peer_measurement.encoding_seconds / measurement.seconds:.2f} to encoding alone"
        self.write_row(
            [
                feature,
                size,
                interface,
                *(_format_measurement(measurement) if measurement else "---"),
                peer,
                *_format_measurement(peer_measurement),
                ratio,
            ]
        )
        row = {"feature": feature, "input": size, "interface": interface, "peer": peer}
        self._append(
            ".jsonl", json.dumps(row | {"cutline_result": measurement, "peer_result": peer_measurement}, default=asdict)
        )

    def _append(self, suffix, text):
        with Path(self.name + suffix).open("a", encoding="utf-8") as file:
            print(text, file=file)


def _format_measurement(measurement):
    if not measurement or measurement.error:
        return f"FAILED: {measurement.error}" if measurement else "", "", ""
    return (
        f"{measurement.seconds:.{3 if measurement.seconds < 1 else 2 if measurement.seconds < 10 else 1}f}",
        f"{measurement.memory:.2f}",
        measurement.quality,
    )
