"""What is known of every clip's sound."""

import pyarrow as pa

AUDIO_STAT_TYPES = {
    "seconds": pa.float64(),
    "sample_rate": pa.int32(),
    "channels": pa.int32(),
    "peak": pa.float64(),
    "rms": pa.float64(),
    "clipped": pa.float64(),
}
