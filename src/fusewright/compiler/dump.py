"""Writes the graphs as the pass saw and left them."""

import itertools
from pathlib import Path

from torch.fx import Graph

from fusewright.compiler.details import listing
from fusewright.files import PathLike, write_atomically


def fresh_path(folder: PathLike, stem: str, suffix: str) -> Path:
    """Claims a name that no earlier graph, run or rank has taken."""
    home = Path(folder).expanduser()
    home.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        try:
            (path := home / f"{stem}_{number}{suffix}").touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return path


class GraphDump:
    def __init__(self, folder: PathLike, name: str, graph: Graph) -> None:
        self._graph, self._path = graph, fresh_path(folder, name, ".before.txt")
        write_atomically(self._path, listing(graph, with_lines=True) + "\n")

    def finish(self) -> None:
        after = self._path.with_name(self._path.name.replace(".before.", ".after."))
        write_atomically(after, listing(self._graph, with_lines=True) + "\n")
