"""Apart from the tests that the script runs, or it would seem to catch every break."""

from scripts import mutate_lowering


def test_every_break_of_the_mutation_script_still_fits_the_source():
    assert len(list(mutate_lowering.edit_mutants())) == sum(map(len, mutate_lowering.EDITS.values()))
