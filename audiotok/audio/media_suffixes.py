"""The suffixes by which a file is recognized as audio, or as a video that has an audio track."""

MEDIA_SUFFIXES = (
    *(".aac", ".afc", ".aif", ".aifc", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".m4b", ".mka", ".mp3"),
    *(".oga", ".ogg", ".opus", ".sph", ".w64", ".wav", ".wma", ".avi", ".mkv", ".mov", ".mp4", ".webm"),
)
