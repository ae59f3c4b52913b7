"""The table of backends. Each is imported only when chosen: the CPU needs no Triton."""

from pkgutil import resolve_name

import torch

from protocol.errors import StartupError
from protocol.settings import ModelSettings
from workers.backends.interface import Backend

BACKENDS = {
    "cpu": "workers.backends.cpu:CpuBackend",
    "cuda": "workers.backends.cuda:CudaBackend",
    "reference": "workers.backends.reference:ReferenceBackend",
}


def create_backend(settings: ModelSettings, weight_dtype: torch.dtype) -> Backend:
    """The backend that the settings name; for `auto`, the device's own, or else `reference`."""
    own = "cuda" if settings.device == "cuda" else "cpu"
    name = own if settings.backend == "auto" else settings.backend
    try:
        backend: Backend = resolve_name(BACKENDS[name])(settings, weight_dtype)
    except ImportError as error:
        if settings.backend != "auto":
            raise StartupError(f"The {name} backend is not available: {error}") from error
        backend = resolve_name(BACKENDS["reference"])(settings, weight_dtype)
        backend.warnings = (f"On the slow path: no {name} backend ({error}).", *backend.warnings)
    return backend
