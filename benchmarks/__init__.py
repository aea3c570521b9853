"""Speed and memory beside the fastest peers. See docs/performance.md."""
