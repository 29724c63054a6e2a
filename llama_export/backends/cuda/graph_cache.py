"""The CUDA graphs that a backend keeps, one for each shape of call."""

from collections import OrderedDict, deque
from collections.abc import Hashable

_REMEMBERED = 16  # the latest shapes that ran without a graph


class GraphCache[Graph]:
    """Holds at most `capacity`. A backend that must free a graph itself calls `evict` before it adds to a full one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        self._met: deque[Hashable] = deque(maxlen=_REMEMBERED)

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def full(self) -> bool:
        return len(self) >= self._capacity

    def get(self, shape: Hashable) -> Graph | None:
        if shape in self._graphs:
            self._graphs.move_to_end(shape)
        return self._graphs.get(shape)

    def recurs(self, shape: Hashable) -> bool:
        """Note a shape that has no graph, and say if it was met lately. One use does not repay a capture."""
        known = shape in self._met
        if not known:
            self._met.append(shape)
        return known

    def add(self, shape: Hashable, graph: Graph) -> Graph:
        if self.full:
            self.evict()
        self._graphs[shape] = graph
        return graph

    def evict(self) -> Graph:
        """Give up the graph that was used longest ago."""
        return self._graphs.popitem(last=False)[1]

    def clear(self) -> None:
        self._graphs.clear()
