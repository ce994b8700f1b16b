"""What trainers share. Nothing here knows of Redis or the store."""
