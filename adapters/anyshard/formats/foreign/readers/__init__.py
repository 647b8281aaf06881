"""One file for each layout of checkpoint. Every file here is found, so a new one needs no change elsewhere.

A reader has `read(target: Target) -> Saved | None`, which returns None if the target is not of its layout, and an
`ORDER`: readers are asked from the lowest up, so a layout comes before those whose files it contains.
"""
