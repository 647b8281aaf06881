"""Writes the recorded results into docs/downstream.md, between its two markers."""

import collections
import json
import re
from pathlib import Path

PAGE, RESULTS = Path(__file__).parents[2] / "docs/downstream.md", Path(__file__).parent / "results"
HEAD = ["Code base", "Versions", "Trained", "Resumed", "Resumes with stock", "Notes"]
WAYS = {("from stock", "to stock"): "both ways", ("from stock",): "from stock", (): "no"}


def largest(*groups):
    difference = max(each for group in groups for each in group.values())
    return f"{difference:.0e}".replace("e-0", "e-") if difference else "0"


def notes_of(record):
    notes = re.split(r"(?<=\.) (?=[A-Z])", record["note"]) if record["note"] else []
    notes += ["No evaluation is compared."] * (not record["evaluates"])
    return notes + ["This torch has no FSDP2."] * ("fsdp2" not in record["trained"])


def row(record, shared):
    notes = notes_of(record)
    numbers = [f"({number})" for number, note in enumerate(shared, 1) if note in notes]
    return [
        record["name"],
        ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
        largest(record["trained"]),
        largest(record["resumed"], record["crossed"]),
        WAYS[tuple(record["crossed"])],
        " ".join([*(note for note in notes if note not in shared), *numbers]),
    ]


def page():
    """A table for each device. A note that several rows have is given once, with a number."""
    records = [json.loads(file.read_text()) for file in sorted(RESULTS.glob("*.json"))]
    counts = collections.Counter(note for record in records for note in notes_of(record))
    shared = [note for note, count in counts.items() if count > 1]
    text = ""
    for device in sorted({record["device"] for record in records}):
        rows = [HEAD, ["---"] * len(HEAD), *(row(record, shared) for record in records if record["device"] == device)]
        text += f"## On the {device}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in rows) + "\n"
    text += "".join(f"{number}. {note}\n" for number, note in enumerate(shared, 1))
    return re.sub(r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)", lambda _: text, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
