"""The steps of a run, from probing the audio to publishing a version. Each Prefect task calls one of them."""
