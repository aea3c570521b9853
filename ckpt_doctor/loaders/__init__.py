"""Discovery, then one module per format. Bad input gives findings, not exceptions."""
