"""Data on disk, as numbered images with labels. A reader checks what it can at once, and reads a row when asked."""
