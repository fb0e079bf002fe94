"""momentumd against its peers and its own targets. docs/performance.md gives the method."""
