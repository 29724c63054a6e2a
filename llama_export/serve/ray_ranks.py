"""Ranks as Ray actors, one in each bundle of their replica's placement group."""

from collections.abc import Collection
from typing import Any

from llama_export.backends.ranks.rank import LOOPBACK, Rank, Seat
from llama_export.backends.ranks.supervisor import LOADING, lost


class RankActor:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def address(self) -> str:
        import ray

        return ray.util.get_node_ip_address()

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return self._rank.answer(method, arguments)


def seats(addresses: list[str]) -> list[Seat]:
    """Ray shows each actor its own GPU alone. Ranks that share one machine have no need of its network."""
    apart = len(set(addresses)) > 1
    return [Seat(rank, address if apart else LOOPBACK, 0) for rank, address in enumerate(addresses)]


class Actors:
    """Ray ends these when the replica that made them ends."""

    def __init__(self, group: Any, rank: Rank, ranks: int, seconds: float) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._ray, actor = ray, ray.remote(RankActor)
        self._actors: list[Any] = [
            actor.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            ).remote(rank)
            for index, bundle in zip(range(ranks), group.bundle_specs, strict=True)
        ]
        self._calls: dict[int, Any] = {}
        self.seats = seats(ray.get([each.address.remote() for each in self._actors], timeout=LOADING * seconds))

    def send(self, rank: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._calls[rank] = self._actors[rank].answer.remote(method, arguments)

    def receive(self, ranks: Collection[int], seconds: float) -> dict[int, Any]:
        ready, _ = self._ray.wait([self._calls[rank] for rank in ranks], timeout=seconds)
        return {rank: self._result(rank) for rank in ranks if self._calls[rank] in ready}

    def _result(self, rank: int) -> Any:
        try:
            return self._ray.get(self._calls[rank])
        except self._ray.exceptions.RayError as cause:
            raise lost(rank, f"was lost ({type(cause).__name__})") from None

    def close(self) -> None:
        for actor in self._actors:
            self._ray.kill(actor)
