"""What a task keeps on disk, and what it does when that is damaged."""
