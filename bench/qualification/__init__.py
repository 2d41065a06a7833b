"""The parts of qualify.py. They use only Python's own library, so that a bundle needs no package."""
