"""Checks that span files, by topic. Each yields findings and prints nothing."""
