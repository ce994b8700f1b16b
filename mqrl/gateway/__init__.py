"""What a gateway does for outside simulators, apart from Redis and the store; and their client."""
