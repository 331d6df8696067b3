"""The command line of each recipe. These modules import nothing heavy until `load` is called.

A module's docstring is its help. It has `DATA`, the help of --data; `PRESETS`, a description of each preset
by name, the default first; `add_arguments(parser)`; and `load()`, which returns the recipe's class and its
presets. A flag has no default, and replaces the field of its name in the model's configuration or the recipe.
"""

from importlib import import_module

_NAMES = [
    "aescrop",
    "composition",
    "detection",
    "sampnet",
    "teacher",
    "ranker",
]
RECIPES = {name: import_module(f"{__name__}.{name}") for name in _NAMES}
