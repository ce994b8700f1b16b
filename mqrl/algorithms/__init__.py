"""The trainers. They turn batches into updates, and know nothing of Redis or the store."""
