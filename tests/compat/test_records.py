"""The page, tox.ini and the declarations agree with the matrix and its records. The matrix itself leaves these out."""

import pytest

from anyshard.backends.features import FEATURES
from anyshard.backends.registry import BUILT_IN
from anyshard.versions.release import NEWEST_KNOWN, OLDEST_KNOWN
from compat import page, records, toxini
from compat.matrix import RELEASES
from declarations import declared
from parity import TORCH

RECORDS = records.read_all()


def test_the_page_is_current():
    current = page.render(RECORDS, records.read_checks())
    assert page.PATH.read_text(encoding="utf-8") == current, "run `python -m compat generate`"


def test_tox_ini_is_current():
    assert toxini.PATH.read_text(encoding="utf-8") == toxini.render(), "run `python -m compat generate`"


def test_the_matrix_has_every_known_release():
    known = [OLDEST_KNOWN, *((2, minor) for minor in range(NEWEST_KNOWN[1] + 1))]
    assert list(RELEASES) == [f"{major}.{minor}" for major, minor in known]


@pytest.mark.parametrize("step", RECORDS)
def test_recorded_results_agree_with_their_declarations(step):
    assert list(records.disagreements(RECORDS[step])) == []


@pytest.mark.core
def test_the_declarations_are_those_that_were_recorded():
    release = "{}.{}".format(*TORCH)
    if release not in RELEASES:
        pytest.skip(f"torch {release} is not in the matrix")
    today = {backend: {feature: declared(backend, feature) for feature in FEATURES} for backend in BUILT_IN}
    assert today == RECORDS.get(release, {}).get("declared"), f"run `tox -e matrix -- {release}`"
