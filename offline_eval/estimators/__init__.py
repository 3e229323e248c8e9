"""The estimators: one interface, one result type, and one file a family."""
