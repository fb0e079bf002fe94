"""The momentumd daemon and its command line."""
