"""docs/patches.md has the patches of mmengine, and no others."""

import importlib

from anyshard import patching
from anyshard.dropin import mmengine
from patch_tables import assert_table_is_true
from ranks import run_in_fork


def install_and_compare():
    importlib.import_module("mmengine.runner")
    mmengine.uninstall()
    patching.MADE.clear()
    mmengine.install(checkpoint_format="sharded")
    assert_table_is_true("mmengine", patching.MADE)


def test_the_table_is_true():
    run_in_fork(install_and_compare)
