"""This module holds entries of other tools' manifests."""

# One second of a.wav, as Lhotse describes it.
CUT = {
    "id": "c",
    "type": "MonoCut",
    "start": 0,
    "duration": 1,
    "channel": 0,
    "recording": {
        "sources": [{"type": "file", "channels": [0], "source": "a.wav"}],
        "sampling_rate": 8,
        "num_samples": 8,
    },
    "supervisions": [{"start": 0, "duration": 1, "text": "The kettle is on.", "speaker": "7"}],
}
