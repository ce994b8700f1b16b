"""What keeps a GPU busy: copies beside the work, and steps replayed as graphs."""
