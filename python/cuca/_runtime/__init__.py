"""The native modules, what they need loaded, and the devices that they see."""

from cuca._runtime.loader import (
    GRAPH_SCHEMA,
    VERSION,
    install_command,
    is_installed,
    module_with,
    native_for,
)

__all__ = [
    "GRAPH_SCHEMA",
    "VERSION",
    "install_command",
    "is_installed",
    "module_with",
    "native_for",
]
