"""Errors for a caller's mistakes that say what to do."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager


def refuse_unknown(owner: str, given: Mapping[str, object], known: Set[str]) -> None:
    """Python itself does not check `**options`, so a misspelt one would be ignored."""
    if unknown := given.keys() - known:
        raise TypeError(f"{owner} has no option {', '.join(sorted(unknown))}.")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in the block into one that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs nessi's `{extra}` extra ({error.name} is missing). "
            f'In the folder of nessi\'s source, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
