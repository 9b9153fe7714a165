"""The process behind `cypris plan`: a start of the engine, up to where the workers would allocate."""

import sys

import msgspec
from msgspec.structs import replace

from cypris_engine.planning.memory_plan import make_plan
from cypris_engine.planning.plan import Plan, advice, table
from cypris_proto.byte_sizes import show_size
from cypris_proto.description import Forecast
from cypris_proto.errors import StartupError
from cypris_proto.launch import PlanLaunch
from cypris_proto.process import Child, Parent, run_child


def main(launch: PlanLaunch, parent: Parent) -> None:
    forecast = _ask_worker(launch)
    plan = make_plan(launch.engine, launch.parallel, forecast.model)
    plan = replace(plan, notes=[*_premises(launch, forecast, plan), *plan.notes])
    if launch.as_json:
        premises = {"assumed_weights": forecast.assumed_weights, "assumed_cards": bool(launch.card_bytes)}
        fields = {"model": launch.model.model, **premises, **msgspec.structs.asdict(plan)}
        print(msgspec.json.format(msgspec.json.encode(fields).decode()))
    else:
        print(_report(launch, plan))
    sys.exit(0 if plan.fits else 1)


def _ask_worker(launch: PlanLaunch) -> Forecast:
    worker = Child("worker", "cypris_workers.planning", launch)
    report, status = worker.read_report(), worker.wait()
    if report:
        return msgspec.json.decode(report, type=Forecast)
    if status == 1:
        sys.exit(1)  # It has said why.
    raise StartupError(worker.obituary())


def _premises(launch: PlanLaunch, forecast: Forecast, plan: Plan) -> list[str]:
    if launch.card_bytes:
        sizes = " or ".join(map(show_size, dict.fromkeys(launch.card_bytes)))
        notes = [f"This is for an idle card of {sizes}{' for each rank' if plan.ranks[1:] else ''}."]
        if any(rank.offloaded or rank.swap_space for rank in plan.ranks):
            notes.append("The host's memory is assumed to be enough.")
    else:
        devices = " and ".join(dict.fromkeys(rank.device.removeprefix("the ") for rank in plan.ranks))
        notes = [f"This is for this machine's {devices}, as it is now. --gpu-memory 24GiB plans for a card that size."]
    if forecast.assumed_weights:
        notes.append("The weights' sizes are assumed from the config, since their files are not here.")
    return notes


def _report(launch: PlanLaunch, plan: Plan) -> str:
    verdict = plan.problem or f"it fits, with a context of {plan.max_model_len} tokens"
    title = f"{launch.model.model} is a {plan.architecture} of {plan.parameters:,} parameters, run in {plan.dtype}."
    lines = [title, "", table(plan), ""]
    lines += [*plan.notes, *plan.warnings, "", f"{verdict[0].upper()}{verdict[1:]}."]
    return "\n".join([*lines, advice(plan)]).rstrip()


if __name__ == "__main__":
    run_child("engine", PlanLaunch, main)
