"""The client of momentumd."""
