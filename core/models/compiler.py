from core.models.loading import load_spec as compile_pair

__all__ = ["compile_pair"]
