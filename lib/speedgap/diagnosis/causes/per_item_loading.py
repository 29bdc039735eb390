"""Batches put together in Python, one small item at a time."""

import ast
import math
import re
from collections.abc import Iterator
from typing import Any

from speedgap.diagnosis.causes import Cause, Suspect
from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.evidence import Evidence, ranked, share, sites
from speedgap.diagnosis.records import Sample, Site
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, is_plain, last_name

# An item that takes longer is being decoded or augmented, which batching would not remove.
_LONGEST_ITEM_SECONDS, _SMALLEST_BATCH = 400e-6, 8
_ARGUMENTS = ("dataset", "batch_size", "shuffle", "sampler")
_FETCHING = {"select", "slice", "unsqueeze", "detach", "_local_scalar_dense", "lift_fresh", "index", "clone"}
_CONVERSIONS = {"tensor", "as_tensor", "from_numpy", "float", "long", "to", "astype"}
_MOST_ELEMENTS_IN_MEMORY = 2**26
_IN_MEMORY = """

def {name}(loader):
    \"""The same batches, cut from one collated copy of the data set, whose items must never change.\"""
    everything = range(len(loader.dataset))
    whole = loader.collate_fn([loader.dataset[index] for index in everything])

    def pick(rows, part=whole):
        rows = {torch}.as_tensor(rows)
        if isinstance(part, dict):
            return {{key: pick(rows, value) for key, value in part.items()}}
        return part[rows] if {torch}.is_tensor(part) else [pick(rows, value) for value in part]

    return {torch}.utils.data.DataLoader(
        everything, batch_sampler=loader.batch_sampler, collate_fn=pick, generator=loader.generator
    )

"""


def detect(seen: Evidence) -> Suspect | None:
    suspects = filter(None, (_by_loader(seen), _by_hand(seen)))
    return max(suspects, key=lambda suspect: suspect.share or 0, default=None)


def _fetching(seen: Evidence, collators: set[str]) -> list[Sample]:
    """What the user's own `collate_fn` does besides stacking, such as padding, whole batches need too."""
    functions = ((source, f) for source in seen.sources() for f in find(source.tree, ast.FunctionDef))
    spans = [source.site(function) for source, function in functions if function.name in collators]
    loading = seen.where(lambda sample: sample.within("_BaseDataLoaderIter.__next__"))
    return [s for s in loading if s.callee.endswith("stack") or not any(x.covers(s.stack[-1]) for x in spans)]


def _by_loader(seen: Evidence) -> Suspect | None:
    uses = seen.events(CAUSE.id, "used")
    if not uses or not (samples := _fetching(seen, {use.detail[3] for use in uses})):
        return None
    places = ranked((site.place, sample.seconds) for sample in samples for site in sample.stack)
    uses.sort(key=lambda use: -places.get(use.stack[-1].place, 0))
    made = {event.detail[1]: event for event in seen.events(CAUSE.id, "made")}
    batch = uses[0].detail[2]
    item_seconds = share(samples) * seen.pace.step_seconds / batch
    if batch < _SMALLEST_BATCH or item_seconds > _LONGEST_ITEM_SECONDS:
        return None
    homes = list(dict.fromkeys(made[use.detail[1]].stack[-1] for use in uses if use.detail[1] in made))
    evidence = f"The loader fetches {batch:,} items for each batch, one call each, and then stacks them."
    return Suspect((homes or uses[0].stack[-1:])[0], share(samples), evidence, _batched(seen, homes), samples)


def _batched(seen: Evidence, homes: list[Site]) -> Iterator[Rewrite]:
    found = [(site, seen.source(site), seen.source(site).at(site, ast.Call)) for site in homes]
    # A new loader has another batch size and sampler, of which the script must take no notice.
    read = {site: seen.code.attributes_read(source, call) for site, source, call in found if call}
    homes = [site for site in read if all(node.attr == "dataset" for _, node in read[site])]
    uses = {event.detail[1]: event.detail for event in seen.events(CAUSE.id, "used")}
    made = [(event.stack[-1], uses.get(event.detail[1])) for event in seen.events(CAUSE.id, "made")]
    custom = {site for site, use in made if not use or use[4] != "TensorDataset"}
    for chosen in (homes, homes[:1]):
        edits = [edit for site in chosen for edit in _sample_whole_batches(seen.source(site), site)]
        doubtful = bool(custom.intersection(chosen)) and not _only_indexes(seen.code)
        assumes = "the data set treats a batch as it treats each item" * doubtful
        yield Rewrite("index the data set with whole batches", edits, assumes=assumes)
    a_batch = seen.per_step(op.calls * math.prod(op.output) for op in seen.ops if op.name == "stack")
    if seen.step and 0 < a_batch * seen.step.length < _MOST_ELEMENTS_IN_MEMORY:
        special = {site for site, use in made if not use or not use[5]}
        sized = [x for x in homes if all(last_name(home.parent(node)) == "len" for home, node in read[x])]
        edits = [
            edit for site in sized if site not in special for edit in _collate_once(seen.source(site), site)
        ]
        yield Rewrite("collate the data set once, and index that", edits, assumes="no item ever changes")


def _only_indexes(code: Codebase) -> bool:
    """Whether each of the user's data sets gets its items without a branch or a call, but for conversions."""
    getters = [function for _, function in code.functions.get("__getitem__", ())]
    branches = find(getters, (ast.If, ast.IfExp, ast.BoolOp))
    return bool(getters) and not branches and set(map(last_name, find(getters, ast.Call))) <= _CONVERSIONS


def _collate_once(source: Source, site: Site) -> list[Edit]:
    """For a data set that takes only single indices."""
    if not (call := source.at(site, ast.Call)):
        return []
    (torch, imports), name = source.module("torch"), source.unused("in_memory")
    helper = source.at_start(_IN_MEMORY.format(name=name, torch=torch).replace("    ", source.tab))
    return [*imports, helper, *source.through(call, name)]


def _sample_whole_batches(source: Source, site: Site) -> list[Edit]:
    call = source.at(site, ast.Call)
    if not call or len(call.args) > len(_ARGUMENTS):
        return []
    given = dict(zip(_ARGUMENTS, map(source.code, call.args), strict=False))
    given |= {pair.arg or "": source.code(pair.value) for pair in call.keywords}
    if "dataset" not in given or given.keys() & {"", "collate_fn", "batch_sampler"}:
        return []
    torch, edits = source.module("torch")
    data, dataset, shuffle = f"{torch}.utils.data", given.pop("dataset"), given.pop("shuffle", "False")
    statement, added = source.enclosing(call, ast.stmt), []
    if not re.fullmatch(r"[\w.]+", dataset):
        added.append(f"{source.unused('dataset')} = {dataset}")
        dataset = source.unused("dataset")
    generator = f", generator={given['generator']}" if "generator" in given else ""
    orders = {"True": f"{data}.RandomSampler({dataset}{generator})", "False": f"range(len({dataset}))"}
    order = given.pop("sampler", None) or orders.get(shuffle)
    order = order or f"{orders['True']} if {shuffle} else {orders['False']}"
    batches, size = source.unused("index_batches"), given.pop("batch_size", "1")
    added.append(f"{batches} = {data}.BatchSampler({order}, {size}, {given.pop('drop_last', 'False')})")
    others = "".join(f", {name}={value}" for name, value in given.items())
    loader = f"{source.code(call.func)}({dataset}, batch_size=None, sampler={batches}{others})"
    return [*edits, source.before(statement, "\n".join(added)), source.replace(call, loader)]


def _by_hand(seen: Evidence) -> Suspect | None:
    """Loops inside the step that only pick rows, for a `stack`."""
    loops = []
    for loop in seen.run.loops:
        ops = [op for op in seen.ops if any(map(loop.site.covers, op.stack))]
        picks = ops and all(
            op.name in _FETCHING for op in ops if seen.per_step([op.calls]) >= _SMALLEST_BATCH
        )
        many = loop.passes >= _SMALLEST_BATCH * max(loop.entries, 1) and loop.entries > 1
        if picks and many and "select" in {op.name for op in ops} and not any(op.is_matrix for op in ops):
            loops += [loop] if any(op.name in ("stack", "cat") for op in seen.ops) else []
    samples = seen.where(
        lambda sample: any(loop.site.covers(site) for loop in loops for site in sample.stack)
    )
    samples = [sample for sample in samples if sample.callee not in (".item", ".tolist", "builtins.float")]
    if not samples:
        return None
    edits = [edit for loop in loops for edit in _index_at_once(seen.source(loop.site), loop.site)]
    evidence = (
        f"Each batch is picked in {loops[0].passes // loops[0].entries:,} separate calls, and then stacked."
    )
    return Suspect(sites(samples)[0], share(samples), evidence, [Rewrite("index once", edits)], samples)


def _index_at_once(source: Source, site: Site) -> list[Edit]:
    """`stack([data[i] for i in rows])` becomes `data[rows]`."""
    picking = source.at(site, ast.ListComp)
    if not picking or last_name(source.parent(picking)) != "stack" or picking.generators[0].ifs:
        return []
    stack = source.parent(picking)
    axes = [ast.unparse(x) for x in (*stack.args[1:], *(pair.value for pair in stack.keywords))]
    chooses = find(picking.elt, (ast.IfExp, ast.BoolOp))
    if axes not in ([], ["0"]) or len(picking.generators) > 1 or chooses:
        return []
    rows, index = picking.generators[0].iter, ast.unparse(picking.generators[0].target)
    uses = [
        source.replace(name, source.code(rows)) for name in find(picking.elt, ast.Name) if name.id == index
    ]
    if len(uses) > 1 and not is_plain(rows):
        return []
    return [source.replace(stack, source.code(picking.elt, uses))]


def _use(loader: Any) -> Any:
    size = getattr(loader.batch_sampler, "batch_size", None)
    collator = getattr(loader.collate_fn, "__name__", "")
    plain = collator == "default_collate" and not (loader.num_workers or loader.pin_memory)
    dataset = loader.dataset
    while type(dataset).__name__ == "Subset":  # which passes a list of indices on
        dataset = dataset.dataset
    return ("used", id(loader), size, collator, type(dataset).__name__, plain) if size else None


CAUSE = Cause(
    "per-item-loading",
    detect,
    "Index whole batches: `DataLoader(data, batch_size=None, sampler=BatchSampler(RandomSampler(data), n, "
    "False))`, with a `__getitem__` that takes a list, or `x[rows]` on tensors in memory.",
    order=20,
    hooks=[
        ("torch.utils.data.dataloader", "DataLoader.__init__", lambda self, *_, **__: ("made", id(self))),
        ("torch.utils.data.dataloader", "DataLoader.__iter__", _use),
    ],
)
