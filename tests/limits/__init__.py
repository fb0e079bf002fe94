"""What a daemon takes on, and what it does past that."""
