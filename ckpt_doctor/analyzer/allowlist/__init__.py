"""The smallest safe allowlist for a set of files, and the Python that registers it."""
