"""The base class of a stage that has CPU work to do on each clip before its model can take it.

If the stage runs on a GPU, the CPU workers do that work, and leave its output in the *decoded-audio cache*: a folder in
shared memory. For any clip that is not there, background threads of the stage's own worker do the work.
"""

import io
import os
import pickle
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from audiotok.audio.chunking import Samples
from audiotok.audio.decoded_cache import CacheEntryWriter, DecodedAudioCache
from audiotok.audio.prefetch import read_ahead
from audiotok.audio.references import AudioRef
from audiotok.errors import BadInput
from audiotok.stages.base import AudioStage

Inputs = tuple[AudioRef, *tuple[Any, ...]]  # what `reads` names, starting with the audio


class PreprocessingStage(AudioStage):
    """An audio stage whose `process` calls `self.preprocessed(batch)` in place of `self.clips(batch)`."""

    # The size of a clip's preprocessed items, as a multiple of the size of its samples.
    preprocessed_size: float

    @abstractmethod
    def preprocess(self, inputs: Inputs, blocks: Iterator[Samples]) -> Iterator[Any]:
        """Yield one clip's items for the model. They must be picklable, and not None.

        This may be called from several threads, and on a copy of the stage that is not loaded.
        """

    def cache_preprocessed(self, batch: Sequence[Inputs], cache: DecodedAudioCache) -> None:
        """Preprocess the clips into the cache, as far as they fit. A CPU worker calls this for a GPU's worker."""
        [spec] = cache.specs
        streams = self.sample_streams([reference for reference, *_ in batch])
        for inputs, blocks in zip(batch, streams, strict=True):
            # The stage will meet a bad clip's error again when it preprocesses that clip itself.
            with suppress(BadInput), CacheEntryWriter(cache, spec.subfolder) as writer:
                for item in self.preprocess(inputs, blocks):
                    writer.write(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
                writer.write(pickle.dumps(None))  # marks the end
                writer.commit(_entry_name(inputs[0]))

    def preprocessed(self, batch: Sequence[Inputs]) -> Iterator[Iterator[Any]]:
        """Yield an iterator of items for each clip, in order. Reading a clip's items may raise `BadInput`."""
        cache = batch[0][0].cache if batch else None
        folder = self.want.subfolder if self.want else ""
        cached_names = set(cache.list_entries(folder)) if cache else set()
        uncached = [inputs for inputs in batch if _entry_name(inputs[0]) not in cached_names]
        streams = self.sample_streams([reference for reference, *_ in uncached])
        prefetched = read_ahead(map(self.preprocess, uncached, streams), self.decode_threads, self.add_waiting_time)

        for inputs in batch:
            name = _entry_name(inputs[0])
            if name not in cached_names:
                yield next(prefetched)
            elif cache and (file := cache.open_entry(folder, name)):
                yield _take_items(file)
            else:  # An earlier row of the batch had the same audio, and took the entry.
                yield self.preprocess(inputs, next(self.sample_streams(inputs[:1])))


def _entry_name(reference: AudioRef) -> str:
    return f"{reference.content}-preprocessed-{reference.gain_db}"


def _take_items(file: io.FileIO) -> Iterator[Any]:
    """Yield the items of a cache entry, and delete it."""
    with suppress(FileNotFoundError):
        os.unlink(file.name)
    with io.BufferedReader(file) as buffered:
        while (item := pickle.load(buffered)) is not None:
            yield item
