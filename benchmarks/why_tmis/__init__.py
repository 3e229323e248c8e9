"""The experiments behind docs/why-tmis.md."""
