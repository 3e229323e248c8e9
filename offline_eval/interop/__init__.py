"""Other tools' datasets, tables and saved policies."""
