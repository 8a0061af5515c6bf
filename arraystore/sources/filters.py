"""Which objects of a source a job is to copy."""

import difflib
import fnmatch
from collections.abc import Iterable

from arraystore.errors import NoSuchMemberError, WrongTypeError
from arraystore.model.nodes import split_path

Patterns = str | Iterable[str] | None


class Choice:
    """`include` and `exclude`: paths or shell patterns, each covering all beneath a match."""

    def __init__(self, include: Patterns = None, exclude: Patterns = None) -> None:
        self.include, self.exclude = _patterns(include), _patterns(exclude)
        self._unused = {*self.include, *self.exclude}
        self._seen: list[str] = []

    def _matches(self, patterns: list[str], path: str) -> bool:
        found = [p for p in patterns if p == path[1:] or fnmatch.fnmatchcase(path[1:], p)]
        self._unused.difference_update(found)
        return bool(found)

    def includes(self, path: str) -> bool:
        self._seen.append(path[1:])
        return self._matches(self.include, path)

    def excludes(self, path: str) -> bool:
        if not self._matches(self.exclude, path):
            return False
        self._unused -= {p for p in self._unused if p.startswith(path[1:] + "/")}
        self.includes(path)
        return True

    def may_include_under(self, path: str) -> bool:
        return any(p.startswith(path[1:] + "/") or set(p) & set("*?[") for p in self.include)

    def check_used(self, label: str) -> None:
        for pattern in sorted(self._unused):
            close = difflib.get_close_matches(pattern, list(dict.fromkeys(self._seen))[:5000], 3)
            hint = (
                f"did you mean {' or '.join(map(repr, close))}?"
                if close
                else "see 'arraystore info'"
            )
            raise NoSuchMemberError(f"nothing in {label} matches {pattern!r}; {hint}")

    def chosen(self, paths: Iterable[str], label: str) -> list[str]:
        """Apply the choice to a flat list of paths, such as a table's columns."""

        def wanted(path: str) -> bool:
            names = split_path(path)
            levels = ["/" + "/".join(names[: depth + 1]) for depth in range(len(names))]
            included = sum(map(self.includes, levels)) or not self.include
            return bool(included) > sum(map(self.excludes, levels))

        found = list(filter(wanted, paths))
        self.check_used(label)
        return found


def _patterns(given: Patterns) -> list[str]:
    patterns = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise WrongTypeError(f"include and exclude take names or patterns, not {given!r}")
    return ["/".join(split_path(pattern)) or "*" for pattern in patterns]
