"""Speed and memory beside the fastest peers. See docs/reference/performance.md."""
