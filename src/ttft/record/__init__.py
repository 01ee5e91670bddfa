"""The record and the profile, their files, and statistics."""
