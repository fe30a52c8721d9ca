"""A manifest records the version of audiotok that wrote it, and nothing else depends on that record."""

import json
import shutil

import pytest

import audiotok
from audiotok.io.digests import digest_of
from audiotok.store.history import roll_back
from audiotok.store.verify import verify_store
from audiotok.store.versions import Store, manifest_digest
from tests.support.corpus import DMEL, cli, contents

FORMATS = ("dpo", "jsonl", "npy", "parquet", "report")
LATER_VERSION = "99.0.0"


@pytest.fixture
def upgrade(monkeypatch):
    """Return a function that makes later manifests look as if a newer audiotok wrote them."""
    return lambda: monkeypatch.setattr("audiotok.store.versions.__version__", LATER_VERSION)


def read_manifest(corpus, number):
    return Store(corpus.store).version(number).manifest


def remove_recorded_version(corpus, number):
    """Rewrite a manifest as audiotok 0.1 would have written it."""
    path = corpus.store / "versions" / f"{number:06d}.json"
    manifest = json.loads(path.read_text())
    del manifest["audiotok_version"]
    path.write_text(json.dumps(manifest | {"digest": manifest_digest(manifest)}))


def test_new_manifest_records_the_version_that_wrote_it(corpus, upgrade):
    corpus.captioned(2)
    corpus.run()
    upgrade()
    corpus.captioned(3)
    corpus.run()
    assert read_manifest(corpus, 1)["audiotok_version"] == audiotok.__version__
    assert read_manifest(corpus, 2)["audiotok_version"] == LATER_VERSION
    assert read_manifest(corpus, 2)["changes"]["settings"] == []


def test_rollback_records_the_version_that_rolled_back(corpus, upgrade):
    corpus.captioned(2)
    corpus.run()
    upgrade()
    rollback = roll_back(Store(corpus.store), 1)
    assert rollback.manifest["audiotok_version"] == LATER_VERSION
    assert rollback.manifest["checksum"] == read_manifest(corpus, 1)["checksum"]


def test_upgrade_alone_publishes_and_exports_nothing(corpus, upgrade):
    corpus.captioned(2)
    exports = [{"format": "jsonl", "to": "out"}]
    corpus.run(exports=exports)
    manifests = contents(corpus.store / "versions")
    upgrade()
    summary = corpus.run(exports=exports)
    assert (summary["version"], summary["changed"]) == (1, False)
    assert [export["written"] for export in summary["exports"]] == [False]
    assert contents(corpus.store / "versions") == manifests


@pytest.mark.slow
def test_recorded_version_changes_no_exported_byte(corpus):
    corpus.captioned(3)
    corpus.table("votes.csv", "prompt,chosen,rejected", [["p", "0.wav", "1.wav"]])
    corpus.run(pairs={"table": "votes.csv"}, stages={**DMEL, "mel": {"x_res": 8}})
    folder = corpus.root / "out"

    def export_all():
        shutil.rmtree(folder, ignore_errors=True)
        for name in FORMATS:
            cli("export", corpus.store, "--format", name, "--to", folder / name)
        return contents(folder)

    with_version = export_all()
    remove_recorded_version(corpus, 1)
    assert {path.partition("/")[0] for path in with_version} == set(FORMATS)
    assert export_all() == with_version


def test_manifest_without_a_version_opens_verifies_and_is_not_published_again(corpus):
    corpus.captioned(2)
    corpus.run()
    remove_recorded_version(corpus, 1)
    assert len(corpus.data()) == 2
    assert verify_store(Store(corpus.store))["problems"] == []
    assert not corpus.run()["changed"]
    assert "audiotok_version" not in read_manifest(corpus, 1)


def test_new_store_passes_the_checks_that_audiotok_0_1_makes_on_opening(corpus):
    """That version needs format 1 and a digest over all other keys of the manifest. It ignores unknown keys."""
    corpus.captioned(2)
    corpus.run()
    manifest = json.loads((corpus.store / "versions" / "000001.json").read_text())
    recorded_digest = manifest.pop("digest")
    assert json.loads((corpus.store / "audiotok.json").read_text()) == {"format": 1}
    assert manifest["format"] == 1
    assert recorded_digest == digest_of(manifest)
