"""After any history of edits and faults, a store equals that of a clean run."""

import os

import pytest

from tests.support.histories import play

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", range(int(os.environ.get("AUDIOTOK_TEST_SEEDS", 1))))
def test_after_any_history_the_dataset_equals_a_clean_run_s_and_no_foreign_file_has_changed(corpus, tiny_whisper, seed):
    play(corpus, tiny_whisper, seed)
