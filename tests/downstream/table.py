"""Writes the recorded results into docs/downstream.md, between its two markers."""

import json
import re
from pathlib import Path

PAGE, RESULTS = Path(__file__).parents[2] / "docs/downstream.md", Path(__file__).parent / "results"
HEAD = ["Code base", "Versions", "Ran on", "Trained", "Resumed", "Resumes with stock", "Notes"]
WAYS = {("from stock", "to stock"): "both ways", ("from stock",): "from stock", (): "no"}


def largest(*groups):
    difference = max(each for group in groups for each in group.values())
    return f"{difference:.0e}".replace("e-0", "e-") if difference else "0"


def row(record):
    notes = [record["note"]] * bool(record["note"]) + ["No evaluation is compared."] * (not record["evaluates"])
    notes += ["This torch has no FSDP2."] * ("fsdp2" not in record["trained"])
    return [
        record["name"],
        ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
        record["device"],
        largest(record["trained"]),
        largest(record["resumed"], record["crossed"]),
        WAYS[tuple(record["crossed"])],
        " ".join(notes),
    ]


def page():
    rows = [HEAD, ["---"] * len(HEAD), *(row(json.loads(file.read_text())) for file in sorted(RESULTS.glob("*.json")))]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return re.sub(r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)", lambda _: table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
