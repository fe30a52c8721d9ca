"""Cut long recordings into clips, either at the pauses in their speech or by their subtitles."""
