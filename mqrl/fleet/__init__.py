"""Local processes: the supervisor, its children, and the embedded server. Nothing here imports torch."""
