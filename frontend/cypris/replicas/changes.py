"""An operator's change, made on every replica."""

import asyncio

from msgspec.structs import replace

from cypris.errors import EngineDownError
from cypris.replicas.offer import Offer
from cypris.replicas.replica import Replica
from cypris_proto.engine_messages import AdminDone, LoadAdapter, LoadModel, UnloadAdapter, UnloadModel


async def change_model(replicas: list[Replica], change: LoadModel | UnloadModel) -> AdminDone:
    if len(replicas) == 1:
        return await replicas[0].link.administer(change)
    if isinstance(change, UnloadModel):  # As after a load that only some have managed.
        replicas = [each for each in replicas if not each.vacancy] or replicas
    results = await asyncio.gather(*(_try(replica, change) for replica in replicas))
    faults = {replica.name: done.fault for replica, done in zip(replicas, results, strict=True) if done.fault}
    return replace(next(done for done in results if done.fault), fault=_listed(faults)) if faults else results[0]


async def change_adapter(replicas: list[Replica], offer: Offer, change: LoadAdapter | UnloadAdapter) -> AdminDone:
    """One replica makes it, and the others adopt its decree. All frontends pick the same, so changes have an order."""
    name, decrees = change.source.name if isinstance(change, LoadAdapter) else change.name, offer.decrees

    def drawbacks(replica: Replica) -> tuple[bool, ...]:
        if not (shift := replica.shift) or shift not in offer.usable:
            return (True,)
        return False, decrees.is_behind(shift, name), name not in shift.adapters, replica.status.stalled

    done = await min(replicas, key=drawbacks).link.administer(change)
    if not done.fault and (faults := await decrees.faults(name)):
        return AdminDone(done.id, f"the change was made, but not on every replica: {_listed(faults)}")
    return done


async def _try(replica: Replica, change: LoadModel | UnloadModel) -> AdminDone:
    try:
        return await replica.link.administer(change)
    except EngineDownError as error:
        return AdminDone(0, str(error), "busy")


def _listed(faults: dict[str, str]) -> str:
    return "; ".join(f"engine {name}: {fault}" for name, fault in faults.items())
