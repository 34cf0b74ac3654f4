"""The hooks by which transformers collects hidden states and attentions.

A model adds them in its first call that asks for such outputs, and keeps them. They act only during such a call.
"""

import sys
from typing import Any

INSTALLED = "_output_capturing_hooks_installed"  # the attribute by which a model knows that it has them
_MODULE = "transformers.utils.output_capturing"


def is_capturing_hook(function: Any) -> bool:
    return getattr(function, "__module__", None) == _MODULE


def is_capturing() -> bool:
    """Whether a model around the running code is collecting."""
    collector = vars(sys.modules[_MODULE]).get("_active_collector")
    return collector is None or bool(collector.get())


def install_hooks(model: Any) -> None:
    sys.modules[_MODULE].maybe_install_capturing_hooks(model)
