"""A mistake in a plug-in gives an error or a warning, and never wrong data."""

import pytest

from audiotok import AudiotokError
from audiotok.errors import is_permanent
from tests.support.corpus import plan, run

CLASS_STAGE = """
import numpy as np, pyarrow as pa, audiotok
from audiotok.io.arrays import array_field
from audiotok.stages.base import ClipStage, StageSettings

class Own(ClipStage):
    kind, revision, rate_hz = "own", 1, 16_000
    schema = pa.schema([("count", pa.int64()), array_field("codes", "int16", (-1, 2), 1)])

    def process_clip(self, blocks):
        is_second = sum(map(len, blocks)) == 5600
        return {second} if is_second else GOOD
    {more}

GOOD = dict(count=1, codes=[[1, 2]])

@audiotok.register_stage("own")
class Settings(StageSettings):
    def build(self, pins):
        return [Own()]
"""


def run_with(corpus, source, **keys):
    (corpus.root / "own.py").write_text(f"import audiotok\nimport numpy as np\n{source}")
    return corpus.run(**{"plugins": "own.py", "stages": {"own": {}}} | keys)


def function_stage(usual, second, registered=""):
    return (
        f"@audiotok.register_stage('own'{registered})\n"
        f"def own(samples):\n    return dict(value={second} if len(samples) == 5600 else {usual})\n"
    )


@pytest.mark.parametrize(
    ("usual", "second", "registered"),
    [
        ("np.int16([1])", "[70000]", ""),
        ("np.uint8([1])", "np.int8([-1])", ""),
        ("np.int64([1])", "np.uint64([2**63])", ""),
        ("np.float16([1])", "[1e6]", ""),
        ("np.float32([1])", "[2**24 + 1]", ""),
        ("np.int32([1])", "[float('nan')]", ""),
        ("[True]", "[2]", ""),
        ("1", "1234567890123456789", ""),
        ("1", "np.int64(1234567890123456789)", ""),
        ("1", "2**70", ", columns={'value': int}"),
        ("1", "1e30", ", columns={'value': int}"),
    ],
)
@pytest.mark.slow
def test_value_that_its_column_cannot_hold_fails_and_names_the_clip(corpus, usual, second, registered):
    corpus.captioned(2)
    with pytest.raises(AudiotokError, match=r"as value for .*1\.wav, but .*(does not fit|cannot hold)"):
        run_with(corpus, function_stage(usual, second, registered))


@pytest.mark.parametrize(
    ("usual", "second", "registered", "stored"),
    [
        ("np.int16([1])", "[-32768]", "", [-32768]),
        ("np.float16([1])", "[0.1]", "", [0.0999755859375]),
        ("1", "1234567890123456789", ", columns={'value': int}", 1234567890123456789),
    ],
)
@pytest.mark.slow
def test_value_that_fits_is_stored(corpus, usual, second, registered, stored):
    corpus.captioned(2)
    run_with(corpus, function_stage(usual, second, registered))
    value = corpus.data()[1]["value"]
    assert (value.tolist() if isinstance(stored, list) else value) == stored


@pytest.mark.parametrize(("given", "reason"), [("None, None", "bad_input"), ("'', 1.5", "bad_input"), ("7, []", "7")])
@pytest.mark.slow
def test_bad_input_rejects_the_clip_whatever_it_is_given(corpus, given, reason):
    corpus.captioned(2)
    reject = f"def reject():\n    raise audiotok.BadInput({given})\n"
    run_with(corpus, reject + function_stage("1", "reject()"))
    assert corpus.reasons() == {2: reason}


@pytest.mark.parametrize(
    ("second", "more", "message"),
    [
        ("GOOD['cuont']", "", r"failed on .*1\.wav: KeyError"),
        ("__import__('torch').ones(2) @ __import__('torch').ones(3)", "", r"failed on .*1\.wav: RuntimeError"),
        ("None", "", r"1\.wav, the stage own gave None"),
        ("dict(count=1)", "", r"1\.wav, the stage own gave no codes"),
        ("GOOD | dict(count=1.5)", "", r"1\.wav, the stage own gave 1.5 as count"),
        ("GOOD | dict(count='one')", "", r"1\.wav, the stage own gave 'one' as count"),
        ("GOOD | dict(codes=[[70000, 1]])", "", "70000 does not fit int16"),
        ("GOOD | dict(codes=np.ones((2, 4)))", "", r"its shape is \(2, 4\)"),
        ("GOOD", "def process(self, batch): return []", "too few results"),
        ("GOOD", "def process(self, batch): return [GOOD] * (len(batch) + 1)", "too many results"),
        ("GOOD", "def identity(self): return self.settings", "could not be built: AttributeError"),
        ("GOOD", "schema = None", "could not be built: AttributeError"),
        ("GOOD", "def __init__(self): self.lock = __import__('threading').Lock()", "cannot be sent to a worker"),
        ("GOOD", "def load(self, device): import no_such_package", "failed to load: ModuleNotFoundError"),
    ],
)
@pytest.mark.slow
def test_programming_error_in_a_class_stage_names_the_clip_and_is_not_retried(corpus, second, more, message):
    corpus.captioned(2)
    with pytest.raises(AudiotokError, match=message):
        run_with(corpus, CLASS_STAGE.format(second=second, more=more))


@pytest.mark.parametrize("error", ["ConnectionError('reset')", "RuntimeError('CUDA error: invalid size')"])
def test_transient_error_in_a_class_stage_is_still_retried(corpus, error):
    corpus.captioned(2)
    with pytest.raises((ConnectionError, RuntimeError)) as raised:
        run_with(corpus, CLASS_STAGE.format(second="self.fail()", more=f"def fail(self): raise {error}"))
    assert not is_permanent(raised.value)


LEVELS = """
import functools, re
GAIN = 2
TABLE = {"low": [1, 2]}
WINDOW = np.hanning(2000)
WORD = re.compile("a+")
_model = None

@functools.cache
def offset():
    return 10

def own_model():
    global _model
    _model = _model or 1
    return _model

@audiotok.register_stage("own")
def own(samples):
    return {"value": GAIN * offset() * own_model() + TABLE["low"][1] + WINDOW[1000] + bool(WORD)}
"""


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("GAIN = 2", "GAIN = 3", "GAIN"),
        ("[1, 2]", "[1, 3]", "TABLE"),
        ("hanning", "hamming", "WINDOW"),
        ("a+", "b+", "WORD"),
        ("return 10", "return 11", "offset"),
    ],
)
@pytest.mark.slow
def test_edit_that_the_fingerprint_misses_is_a_warning_until_the_stage_is_recomputed(corpus, old, new, name):
    corpus.captioned(2)
    run_with(corpus, LEVELS)
    assert run_with(corpus, f"UNUSED = 1\n{LEVELS}")["warnings"] == []
    [warning] = run_with(corpus, LEVELS.replace(old, new))["warnings"]
    assert f"The stage own uses {name}, which changed" in warning
    run(corpus.recipe_path, recompute=["own"], limit=1)
    assert plan(corpus.recipe_path)["warnings"] == [warning]
    run(corpus.recipe_path, recompute=["own"])
    assert run(corpus.recipe_path)["warnings"] == []


@pytest.mark.slow
def test_edited_class_stage_warns_and_is_recomputed_by_its_new_code(corpus):
    corpus.captioned(2)
    source = CLASS_STAGE.format(second="GOOD", more="")
    run_with(corpus, source)
    assert "uses GOOD" in run_with(corpus, source.replace("count=1", "count=2"))["warnings"][0]
    run(corpus.recipe_path, recompute=["own"])
    assert [clip["count"] for clip in corpus.data()] == [2, 2]
    assert "uses Own.process_clip" in run_with(corpus, source.replace("5600", "5601"))["warnings"][0].replace(
        "GOOD, ", ""
    )


@pytest.mark.parametrize("body", ["return version.nothing", "return {}"])
def test_programming_error_in_an_export_is_not_retried(corpus, body):
    corpus.captioned(1)
    source = (
        "from audiotok.outputs.exports import EXPORTS, Export\n"
        f"class Own(Export):\n    def lack(self, contents): pass\n    def write(self, version, folder): {body}\n"
        "EXPORTS['own'] = Own"
    )
    with pytest.raises(AudiotokError, match=r"The own export failed: (Attribute|Key)Error"):
        run_with(corpus, source, stages={}, exports={"format": "own", "to": "out"})
