"""One task's state, and the one way in to it: `Runtime.execute`."""
