"""What a scan does with the files that are no checkpoint: it judges them for risk, or says why it did not."""
