"""How fast each stage went, and from that, how long the next run will take."""

from collections import Counter, defaultdict
from typing import Any

from audiotok.io import files
from audiotok.runtime.workers.jobs import JobResult
from audiotok.stages.base import AudioStage, Stage

# A stage that waits for audio longer than this share of its time is held up by decoding. A GPU works through some of
# its worker's waiting.
MAX_WAIT_FRACTION = {"cpu": 0.2, "cuda": 0.7}
MAX_IDLE_FRACTION = 0.2  # as is a GPU that stands idle between jobs for this share of the time, while the cores decode


class StageRates:
    def __init__(self, store: str) -> None:
        self._uri = f"{store}/rates.json"
        self._totals: dict[Stage[Any], Counter[str]] = defaultdict(Counter)
        self._devices: dict[Stage[Any], str] = {}

    def add(self, stage: Stage[Any], done: JobResult, audio_seconds: float, workers: int) -> None:
        """`workers` is how many could run this stage side by side."""
        figures: dict[str, Any] = {
            "items": len(done.index),
            "audio": audio_seconds,
            "busy": done.seconds,
            "waited": done.waited_seconds,
            "idle": done.idle_seconds,
            "wall": done.seconds / workers,
        }
        self._totals[stage].update(figures)
        self._devices[stage] = done.device.partition(":")[0]

    def summary(self) -> dict[str, dict[str, Any]]:
        """The rates of one worker, over the time that it spent on the stage."""
        rates = {}
        for stage, it in self._totals.items():
            rates[stage.name] = rate = {"device": self._devices[stage], "worker_seconds": round(it["busy"], 3)}
            rate["items_a_second"] = round(it["items"] / it["busy"], 1)
            if isinstance(stage, AudioStage):
                rate["audio_hours_an_hour"] = round(it["audio"] / it["busy"], 1)
                starved = it["waited"] > MAX_WAIT_FRACTION[self._devices[stage]] * it["busy"]
                rate["limit"] = (
                    "decoding" if starved or it["idle"] > MAX_IDLE_FRACTION * (it["idle"] + it["busy"]) else "model"
                )
        return rates

    def save(self) -> None:
        """Earlier runs count for half each time, so that a small night does not undo what a large one showed."""
        if not self._totals:
            return
        past = files.read_json_or_empty(self._uri)
        for stage, totals in self._totals.items():
            device = self._devices[stage]
            before = it if (it := past.get(stage.fingerprint, {})).get("device") == device else {}
            figures = {key: totals[key] + before.get(key, 0) / 2 for key in ("items", "audio", "wall")}
            past[stage.fingerprint] = {"stage": stage.name, "device": device, **figures}
        files.write_json(self._uri, past)

    def estimate(self, work: dict[Stage[Any], tuple[int, float]]) -> dict[str, Any]:
        """`work` is each stage's items and seconds of audio. CPUs and GPUs work side by side."""
        past = files.read_json_or_empty(self._uri)
        stages: dict[str, float | None] = {}
        by_device: dict[str, float] = defaultdict(float)
        for stage, (items, audio) in work.items():
            if items and (it := past.get(stage.fingerprint)):
                by_length = audio and it["audio"] and stage.max_seconds is None
                seconds = it["wall"] * (audio / it["audio"] if by_length else items / it["items"])
                stages[stage.name] = round(seconds, 3)
                by_device[it["device"]] += seconds
            elif items:
                stages[stage.name] = None
        known = None not in stages.values()
        return {"seconds": round(max(by_device.values(), default=0), 3) if known else None, "stages": stages}
