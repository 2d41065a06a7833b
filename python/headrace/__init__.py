"""A faster DataLoader that survives its workers."""
