"""Answering other projects' imports: with their own code where they have it, and otherwise with ours."""

from fastcrop.dropin.imports.finder import install, installed_copy

__all__ = ["install", "installed_copy"]
