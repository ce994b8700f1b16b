"""What a run keeps in the store, with a module for each kind of object. `retention` finds what can go."""
