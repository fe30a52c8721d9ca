"""What a store remembers about models and plug-ins is found again if it is damaged."""

import pytest

from audiotok.models.checkpoints import ModelPins

ENTRY = {"duration": "int64", "sizes": {"2": 1, "10": 2}}


@pytest.fixture
def entry_path(tmp_path):
    pins = ModelPins(str(tmp_path))
    pins.remember("size", lambda: ENTRY | {"sizes": {2: 1, 10: 2}})
    pins.save()
    return tmp_path / "size.json"


@pytest.mark.parametrize(("old", "new"), [("int64", "int6 "), ("duration", "duratmon"), (": 2", ": 6"), ("{", "")])
def test_damaged_entry_is_found_again_even_if_it_is_still_json(entry_path, old, new):
    entry_path.write_text(entry_path.read_text().replace(old, new))
    assert ModelPins(str(entry_path.parent)).remember("size", lambda: ENTRY) == ENTRY


def test_intact_entry_is_used_even_if_an_earlier_release_gave_it_no_digest(entry_path):
    assert ModelPins(str(entry_path.parent)).remember("size", dict) == ENTRY
    entry_path.with_suffix(".json.digest").unlink()
    assert ModelPins(str(entry_path.parent)).remember("size", dict) == ENTRY
