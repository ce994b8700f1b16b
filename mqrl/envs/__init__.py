"""Makes the user's environments, and steps many copies of one as a batch."""
