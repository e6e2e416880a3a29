"""Sandboxes for coding agents, with a log of all that they touch."""

from .asynchronous import AsyncProcess, AsyncSandbox
from .blocking import Process, Sandbox
from .errors import ChockError, ConflictError, DeniedError, LayerError, LostError, PolicyError, StateError
from .server import Server
from .values import Changes, Event, Output, Policy, Result, Verdict

__all__ = [
    "AsyncProcess",
    "AsyncSandbox",
    "Changes",
    "ChockError",
    "ConflictError",
    "DeniedError",
    "Event",
    "LayerError",
    "LostError",
    "Output",
    "Policy",
    "PolicyError",
    "Process",
    "Result",
    "Sandbox",
    "Server",
    "StateError",
    "Verdict",
]
