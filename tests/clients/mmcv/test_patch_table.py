"""docs/patches.md has the patches of mmcv, and no others."""

import importlib

from anyshard import patching
from anyshard.dropin import mmcv
from patch_tables import assert_table_is_true
from ranks import run_in_fork


def install_and_compare():
    importlib.import_module("mmcls.utils.distribution")
    mmcv.uninstall()
    patching.MADE.clear()
    mmcv.install()
    assert_table_is_true("mmcv", patching.MADE)


def test_the_table_is_true():
    run_in_fork(install_and_compare)
