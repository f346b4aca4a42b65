"""report.html: one file, without scripts, that shows a run."""
