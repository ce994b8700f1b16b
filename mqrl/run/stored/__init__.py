"""What a run keeps in the store, a module for each kind of object; and what it no longer needs."""
