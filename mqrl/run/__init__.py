"""What needs both the broker and the store. Nothing here imports torch."""
