from downstream import table


def test_the_page_gives_the_recorded_results():
    assert table.PAGE.read_text() == table.page(), "run python tests/downstream/table.py"
