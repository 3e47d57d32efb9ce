"""The committed coefficients and tables are the ones that the script derives."""

from scripts.derive_coefficients import DIRECTORY, derive


def test_the_derived_files_are_current():
    assert {path.name: path.read_text() for path in DIRECTORY.iterdir()} == derive()
