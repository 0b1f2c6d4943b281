"""Names the extra that a missing package belongs to."""

from importlib.util import find_spec

from cuca.errors import CucaError


class MissingExtraError(CucaError, ImportError):
    pass


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"{', '.join(missing)} not found: install cuca with the extra `{extra}`, "
            f'as in `pip install ".[{extra}]"` in its checkout'
        )
