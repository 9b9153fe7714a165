"""Decides which features a rank has, and allocates the runner's parts."""

from functools import partial

from cypris_proto.description import Sizes
from cypris_workers.loading.rank import RankLoader
from cypris_workers.pooling.pooler import Pooler
from cypris_workers.runner.inputs.annotations import annotations_for
from cypris_workers.runner.interfaces import Adapters, Drafting, Ending
from cypris_workers.runner.launching.buckets import step_buckets
from cypris_workers.runner.launching.graphs import Graphs
from cypris_workers.runner.network import Network
from cypris_workers.runner.pipeline import Pipeline
from cypris_workers.runner.runner import Runner
from cypris_workers.runner.state.request_rows import Rows
from cypris_workers.runner.state.tables import Block
from cypris_workers.sampling.outputs import Outputs
from cypris_workers.sampling.sampling_pass import SamplingPass
from cypris_workers.speculation.drafter import Host


def assemble_runner(loader: RankLoader, sizes: Sizes) -> Runner:
    """Its weights are not filled yet."""
    model, setup, bank, drafter = loader.allocate(), loader.setup, loader.bank, loader.drafter
    rows, graphs, adapters = Rows(sizes, len(setup.grouping.groups)), Graphs(), bank or Adapters()
    pipeline, buckets = Pipeline(setup.peers, rows), step_buckets(sizes.step_tokens, sizes.lines)

    outputs, tables = None, list(rows.tables)
    if setup.samples:
        outputs = Outputs(setup, rows, pipeline, partial(adapters.logits, model), sizes.lines)
        tables += outputs.tables
    if bank:
        tables += bank.allocate(sizes, setup.device)
    block = Block(tables, setup.device)

    annotations = annotations_for(setup, sizes, rows, loader.tower)
    network = Network(model, setup, sizes, rows, block, buckets, sizes.max_model_len)
    pooling = Pooler(network, setup, sizes, rows, graphs) if setup.pools else Ending()
    sampling, kv_stores = Ending(), [network.kv_store]
    if outputs:
        sampling = SamplingPass(outputs, network, graphs, buckets.singles, adapters.modes, verifies=bool(drafter))
    if drafter:
        assert outputs
        kv_stores += drafter.allocate(Host(sizes, setup.vocabulary, rows, block, outputs, graphs))
    return Runner(
        setup=setup,
        sizes=sizes,
        rows=rows,
        network=network,
        kv_stores=kv_stores,
        graphs=graphs,
        pipeline=pipeline,
        adapters=adapters,
        drafting=drafter or Drafting(),
        annotations=annotations,
        pooling=pooling,
        sampling=sampling,
        matchers=outputs.matchers if outputs and setup.reports else None,
    )
