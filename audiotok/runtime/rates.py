"""Measure how fast each stage ran, and use the speeds of past runs to estimate how long a run will take.

The speeds are kept in the store's `rates.json`, under each stage's fingerprint.

Terms:

- A stage computes one result for each clip or caption, such as a clip's tokens.
- A stage's fingerprint is a hash of everything that defines its results, such as its settings and model.
- A job runs one stage on one batch of inputs.
- The store is the folder that holds the stages' results and the published datasets.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from audiotok.io import files
from audiotok.runtime.workers.jobs import JobResult
from audiotok.stages.base import AudioStage, Stage

# Decoding limits a stage that waits for audio for more than this fraction of its time. The fraction is higher for a
# GPU, which keeps computing during some of the time that its worker waits.
MAX_WAIT_FRACTION = {"cpu": 0.2, "cuda": 0.7}
# Decoding also limits a GPU that is idle between jobs, while the CPUs decode, for more than this fraction of the time.
MAX_IDLE_FRACTION = 0.2


@dataclass
class _StageTotals:
    """The sums over the finished jobs of one stage."""

    stage: Stage[Any]
    device: str = ""  # "cpu" or "cuda"
    # "items" counts inputs. "audio", "busy", "waited", "idle" and "wall" are in seconds: see `StageRates.add`.
    sums: Counter[str] = field(default_factory=Counter)

    @property
    def is_limited_by_decoding(self) -> bool:
        """Return True if the stage spent too long waiting for decoded audio, either during its jobs or between them."""
        busy = self.sums["busy"]
        idle = self.sums["idle"]
        waits_too_long = self.sums["waited"] > MAX_WAIT_FRACTION[self.device] * busy
        return waits_too_long or idle > MAX_IDLE_FRACTION * (idle + busy)


class StageRates:
    """The speeds of the stages in one run."""

    def __init__(self, store: str) -> None:
        self._uri = f"{store}/rates.json"
        # The key is a stage's name and fingerprint, since each task may have its own copy of the stage.
        self._totals: dict[tuple[str, str], _StageTotals] = {}

    def add(self, stage: Stage[Any], result: JobResult, audio_seconds: float, workers: int) -> None:
        """Count one finished job. `workers` is how many jobs of this stage could run at the same time."""
        amounts: dict[str, Any] = {
            "items": len(result.index),
            "audio": audio_seconds,
            "busy": result.seconds,
            "waited": result.waited_seconds,  # for audio, during the job
            "idle": result.idle_seconds,  # before the job
            "wall": result.seconds / workers,  # the job's share of the time on the clock
        }
        totals = self._totals.setdefault((stage.name, stage.fingerprint), _StageTotals(stage))
        totals.sums.update(amounts)
        totals.device = result.device.partition(":")[0]

    def summary(self) -> dict[str, dict[str, Any]]:
        """Return, by stage name, the speed of one worker over the time that it spent on the stage.

        Each stage has "device", "worker_seconds" and "items_a_second". A stage that reads decoded audio also has
        "audio_hours_an_hour", and "limit", which names its bottleneck: "decoding" or "model".
        """
        rate_by_stage_name = {}
        for totals in self._totals.values():
            busy_seconds = totals.sums["busy"]
            rate = {
                "device": totals.device,
                "worker_seconds": round(busy_seconds, 3),
                "items_a_second": round(totals.sums["items"] / busy_seconds, 1),
            }
            if isinstance(totals.stage, AudioStage):
                rate["audio_hours_an_hour"] = round(totals.sums["audio"] / busy_seconds, 1)
                rate["limit"] = "decoding" if totals.is_limited_by_decoding else "model"
            rate_by_stage_name[totals.stage.name] = rate
        return rate_by_stage_name

    def save(self) -> None:
        """Add this run's sums to those in the store.

        The stored sums are halved, not replaced, so that a small run does not undo what a large one measured. Sums
        from another kind of device are dropped.
        """
        if not self._totals:
            return
        saved_by_fingerprint = files.read_json_or_empty(self._uri)
        for totals in self._totals.values():
            stage = totals.stage
            earlier_sums = saved_by_fingerprint.get(stage.fingerprint, {})
            if earlier_sums.get("device") != totals.device:
                earlier_sums = {}
            sums = {
                quantity: totals.sums[quantity] + earlier_sums.get(quantity, 0) / 2
                for quantity in ("items", "audio", "wall")
            }
            saved_by_fingerprint[stage.fingerprint] = {"stage": stage.name, "device": totals.device, **sums}
        files.write_json(self._uri, saved_by_fingerprint)

    def last_device(self, stage: Stage[Any]) -> str | None:
        """Return the device ("cpu" or "cuda") on which an earlier run last computed the stage, if one is saved."""
        device: str | None = files.read_json_or_empty(self._uri).get(stage.fingerprint, {}).get("device")
        return device

    def estimate(self, work: dict[Stage[Any], tuple[int, float]]) -> dict[str, Any]:
        """Estimate the seconds that some work will take, in all ("seconds") and by stage name ("stages").

        `work` has each stage's count of inputs and seconds of audio. A stage with no saved speed gets None, and then
        so does the total. CPUs and GPUs work at the same time, so the total is the longer of their two times.
        """
        saved_by_fingerprint = files.read_json_or_empty(self._uri)
        seconds_by_stage: dict[str, float | None] = {}
        seconds_by_device: dict[str, float] = defaultdict(float)
        for stage, (input_count, audio_seconds) in work.items():
            if not input_count:
                continue
            past_sums = saved_by_fingerprint.get(stage.fingerprint)
            if not past_sums:
                seconds_by_stage[stage.name] = None
                continue
            # Scale the past time by the length of audio. Use the count of inputs instead if a length is unknown, or
            # if the stage reads only the first `max_seconds` of each clip.
            cost_follows_length = audio_seconds and past_sums["audio"] and stage.max_seconds is None
            scale = audio_seconds / past_sums["audio"] if cost_follows_length else input_count / past_sums["items"]
            seconds = past_sums["wall"] * scale
            seconds_by_stage[stage.name] = round(seconds, 3)
            seconds_by_device[past_sums["device"]] += seconds

        total_seconds = None
        if None not in seconds_by_stage.values():
            total_seconds = round(max(seconds_by_device.values(), default=0), 3)
        return {"seconds": total_seconds, "stages": seconds_by_stage}
