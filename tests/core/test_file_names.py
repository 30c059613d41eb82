import pytest

from fedort.core.file_names import as_file_name, from_file_name, is_device


@pytest.mark.parametrize("name", ["CON", "nul", "Aux.lab", "com1", "LPT².x", "prn .csv", "CONOUT$"])
def test_a_device_s_name_is_changed_and_can_be_told_again(name):
    assert is_device(name) and not is_device(as_file_name(name))
    assert from_file_name(as_file_name(name)) == name


@pytest.mark.parametrize("name", ["console", "com10", "x.con", "%41da", "%2E.%2Fup", "%", ""])
def test_other_names_stay(name):
    assert as_file_name(name) == from_file_name(name) == name
