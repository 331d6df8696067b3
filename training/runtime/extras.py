"""Libraries that only training needs, imported when they are first used."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    pass


def import_extra(module: str, extra: str = "train") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs the {extra} extra: pip install '.[{extra}]' in a checkout ({error})"
        ) from error
