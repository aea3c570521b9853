"""Reports as text and SARIF."""
