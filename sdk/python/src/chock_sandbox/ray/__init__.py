"""Sandboxes on a Ray cluster. Ray places them and detects failures; one actor on each node runs `chock serve`."""

from .cluster import Cluster

__all__ = ["Cluster"]
