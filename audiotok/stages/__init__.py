"""The stages, and the part of a recipe that picks them."""

from typing import Any

from pydantic import field_validator

from audiotok.codecs.base import CodecSettings
from audiotok.models.checkpoints import Pins
from audiotok.settings import Settings
from audiotok.stages.base import Stage
from audiotok.stages.clap import ClapSettings, clap_stages
from audiotok.stages.codec import CodecStage
from audiotok.stages.mel import Mel, MelSettings


class Stages(Settings):
    mel: MelSettings | None = None
    codec: CodecSettings | None = None
    clap: ClapSettings | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _listed_means_on(cls, settings: Any) -> Any:
        return {} if settings is None else settings

    def build(self, pins: Pins) -> list[Stage[Any]]:
        stages: list[Stage[Any]] = [Mel(self.mel)] if self.mel else []
        if self.codec:
            stages.append(CodecStage(self.codec, pins))
        if self.clap:
            stages += clap_stages(self.clap, pins)
        return stages
