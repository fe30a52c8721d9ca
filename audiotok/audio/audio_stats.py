"""The names and Arrow types of the statistics that are measured for every clip's audio."""

import pyarrow as pa

AUDIO_STAT_TYPES = {
    "seconds": pa.float64(),
    "sample_rate": pa.int32(),
    "channels": pa.int32(),
    "peak": pa.float64(),  # The largest absolute sample of the mono mix. Full scale is 1.
    "rms": pa.float64(),  # The root mean square of the mono mix.
    "clipped": pa.float64(),  # The fraction of the samples, over all channels, that are at full scale.
}
