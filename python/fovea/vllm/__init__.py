"""Fovea as attention back ends of vLLM: `vllm serve MODEL --attention-backend FOVEA`, or `FOVEA_MLA`."""

__all__ = ["LATENT_NAME", "NAME", "register"]

NAME = "FOVEA"
LATENT_NAME = "FOVEA_MLA"


def register() -> None:
    """Makes the names known. vLLM calls this in each of its processes, as a `vllm.general_plugins` entry."""
    from vllm.v1.attention.backends.mla.prefill.registry import register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import register_backend

    register_backend(NAME, f"{__name__}._backend.Backend")
    register_backend(LATENT_NAME, f"{__name__}._latent.Backend")
    register_mla_prefill_backend(NAME, f"{__name__}._latent.Prefill")
