"""Transcribe and TranscribeStream."""
