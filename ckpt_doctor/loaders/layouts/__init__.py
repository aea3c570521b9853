"""From the files of a candidate to one checkpoint."""
