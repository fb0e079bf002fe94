"""Where values live and updates run: the CPU back end, and XLA for GPUs and TPUs."""
