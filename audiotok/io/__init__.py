"""Files in a folder or on S3, and tables too long for memory. Nothing here knows of audio."""
