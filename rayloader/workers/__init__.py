"""The Ray runtime, the actor pool and its local twin."""
