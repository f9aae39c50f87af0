"""Fovea as an attention back end of vLLM: `vllm serve MODEL --attention-backend FOVEA`."""

__all__ = ["NAME", "register"]

NAME = "FOVEA"


def register() -> None:
    """Makes the name known. vLLM calls this in each of its processes, as a `vllm.general_plugins` entry."""
    from vllm.v1.attention.backends.registry import register_backend

    register_backend(NAME, f"{__name__}._backend.Backend")
