"""These tests check the tokenizer that an `lm` export reads, and the one that it writes."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers

from tests.support import vocabularies
from tests.support.corpus import cli, contents, from_hub
from tests.support.language_models import lm, rows
from tests.support.servers import ROOT

TRANSFORMERS_4 = ROOT / ".ci" / "older" / "transformers"
ENCODE = """
import json, sys, transformers
tokenizers = map(transformers.AutoTokenizer.from_pretrained, sys.argv[2:])
found = [[dict(tokenizer(sys.argv[1])), len(tokenizer), tokenizer.eos_token] for tokenizer in tokenizers]
print(json.dumps([transformers.__version__, found]))
"""


@pytest.fixture
def small(corpus):
    corpus.captioned(2)
    return vocabularies.save_small_tokenizer(corpus.root / "small")


@pytest.mark.slow
def test_generic_preset_takes_the_tokenizer_that_it_wrote_and_gives_the_same_ids(corpus, small):
    corpus.run(exports=[lm(small)])
    shutil.copytree(corpus.root / "out/tokenizer", corpus.root / "tuned")
    corpus.run(exports=[lm("./tuned", "again")])
    assert rows(corpus, "again") == rows(corpus)

    corpus.run(stages={"codec": {"model": "dmel", "codebooks": 2}}, exports=[lm("./tuned", "other")])
    first_code = len(transformers.AutoTokenizer.from_pretrained(corpus.root / "tuned"))
    assert first_code <= rows(corpus, "other")[0]["input_ids"][-3] < first_code + 16
    assert len(transformers.AutoTokenizer.from_pretrained(corpus.root / "other/tokenizer")) == first_code + 32


@pytest.mark.slow
def test_tokenizer_from_the_hub_stays_on_its_first_commit_until_the_revision_changes(corpus, small, monkeypatch):
    repository = corpus.root / "hub" / "models--own--words"
    shutil.copytree(small, repository / "snapshots" / ("a" * 40))
    vocabularies.save_tokenizer(repository / "snapshots" / ("b" * 40), 300, {0: "<s>", 1: "</s>"}, 0, 1)
    (repository / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def commit_used(main, **options):
        (repository / "refs/main").write_text(main * 40)
        corpus.run(exports=[lm("own/words", **options)])
        return json.loads((corpus.root / "out/layout.json").read_text())["tokenizer_commit"][0]

    assert commit_used("a") == "a"
    corpus.captioned(3)
    assert commit_used("b") == "a"
    cli("export", corpus.store, "--format", "lm", "--to", corpus.root / "again", "--option", "tokenizer=own/words")
    assert contents(corpus.root / "again") == contents(corpus.root / "out")
    assert commit_used("b", revision="b" * 40) == "b"


@pytest.mark.download
@pytest.mark.skipif(not TRANSFORMERS_4.is_dir(), reason=".ci/run has not installed transformers 4")
def test_written_tokenizer_loads_in_transformers_4_and_encodes_alike(corpus, small):
    from_hub("google-t5/t5-small")
    corpus.table("votes.csv", "prompt,chosen,rejected", [["hello there", "0.wav", "1.wav"]])
    exports = [lm(small, "a"), lm(small, "b", rows="pairs"), lm("google-t5/t5-small", "c")]
    corpus.run(pairs={"table": "votes.csv"}, exports=exports)
    text, folders = "Hello there<|audio_start|><custom_token_9>", [corpus.root / name / "tokenizer" for name in "abc"]

    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4), "USE_TORCH": "0"}
    printed = subprocess.check_output([sys.executable, "-c", ENCODE, text, *folders], env=environment)
    version, found = json.loads(printed)
    assert version.startswith("4.56")
    tokenizers = map(transformers.AutoTokenizer.from_pretrained, folders)
    assert found == [[dict(tokenizer(text)), len(tokenizer), tokenizer.eos_token] for tokenizer in tokenizers]
