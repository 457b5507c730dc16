"""The typed config: its schema, how it is read, and the checks across its sections."""
