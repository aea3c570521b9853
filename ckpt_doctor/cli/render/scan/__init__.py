"""The report of `scan` as text: one screen by default, and every file under `-v`."""
