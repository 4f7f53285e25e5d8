"""The variance model and the sequential test. All of it is pure."""
