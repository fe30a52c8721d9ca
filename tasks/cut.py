"""The cut task."""

from audiotok.compute.computer import Computer
from audiotok.cut import step as library
from audiotok.cut.step import Cutting
from audiotok.probe.step import Probed, Probing
from audiotok.tasks.policy import numbered, step


@step(lambda probed, **_: numbered("cut", probed.number))
def cut(probed: Probed, settings: Cutting, probing: Probing, computer: Computer) -> Probed:
    """Cut a partition's recordings into clips, at pauses or by their subtitles, and probe those."""
    return library.cut(probed, settings, probing, computer)
