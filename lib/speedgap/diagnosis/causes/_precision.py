"""What the causes about a dtype share: timing it against float32, and finding where it was chosen."""

import ast
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from speedgap.diagnosis.causes import Cause, Hook, Suspect
from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.records import Site
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, keyword, last_name
from speedgap.display import significant

_HELPER = "\n\ndef {0}(tensor):\n{1}return tensor.float() if tensor.is_floating_point() else tensor\n"


def replay_saving(op: Any, args: Any, kwargs: Any, change: Any) -> float | None:
    """The share of an operation's time that goes when `change` is applied to its tensors."""
    import torch
    from torch.utils._pytree import tree_map_only

    if torch.Tag.nondeterministic_seeded in op.tags or op._schema.is_mutable or "batch_norm" in op.name():
        return None  # running it again would change the script's results
    changed = tree_map_only(torch.Tensor, change, args)

    def timed(arguments: Any) -> float:
        start = time.perf_counter()
        op(*arguments, **kwargs)
        return time.perf_counter() - start

    try:
        before = timed(args)
        rounds = [(timed(changed), timed(args) if before < 0.05 else before) for _ in range(3)]
    except RuntimeError:
        return None
    return 1 - min(new for new, _ in rounds) / min(old for _, old in rounds)


@dataclass(frozen=True)
class Precision:
    id: str
    dtypes: tuple[str, ...]
    spellings: dict[str, str]  # each way to ask for it, with its float32 twin
    devices: tuple[str, ...]
    why: str

    def cause(self, change: str) -> Cause:
        hooks: list[Hook] = [
            ("torch", "set_default_dtype", self.asked),
            ("torch", "set_default_tensor_type", self.asked),
            ("torch.nn.modules.module", "Module.to", self.asked),
            ("torch.amp.autocast_mode", "autocast.__init__", lambda *_, **__: ("autocast",)),
            *(("torch.nn.modules.module", f"Module.{name}", lambda _: ("asked",)) for name in self.spellings),
        ]
        return Cause(self.id, self.detect, change, order=60, hooks=hooks, probe=self.probe)

    def asked(self, *args: Any, **options: Any) -> Any:
        plain = (
            x for x in (*args, *options.values()) if isinstance(x, str | type) or type(x).__name__ == "dtype"
        )
        return ("asked",) if any(re.search("|".join(self.spellings), str(x)) for x in plain) else None

    def is_ours(self, tensor: Any) -> bool:
        return str(getattr(tensor, "dtype", "")).removeprefix("torch.") in self.dtypes

    def probe(self, op: Any, args: Any, kwargs: Any, result: Any) -> float | None:
        if not any(self.is_ours(x) and getattr(x, "is_cpu", False) for x in args):
            return None
        return replay_saving(
            op, args, kwargs, lambda tensor: tensor.float() if self.is_ours(tensor) else tensor
        )

    def detect(self, seen: Evidence) -> Suspect | None:
        ops = [op for op in seen.ops if op.dtype in self.dtypes and op.device in self.devices and op.stack]
        ops = [op for op in ops if not op.name.startswith("numpy.")]
        if not ops:
            return None
        cost: float | None = seen.op_share(ops, lambda op: op.notes.get(self.id, 0))
        heaviest = max(ops, key=lambda op: (op.seconds, op.calls * (op.flops or 0)))
        evidence = f"The step computes in {heaviest.dtype}. {self.why}"
        if saving := heaviest.notes.get(self.id):
            evidence += f" Its `{heaviest.name}` ran {significant(1 / (1 - saving), 2)}× faster in float32."
        elif not any(op.notes.get(self.id) for op in ops) and any(op.is_matrix for op in ops):
            cost = None if not heaviest.seconds or heaviest.device != "cpu" else cost
        mentions = [(source, node) for source in seen.sources() for node in self.mentions(source)]
        site = self.chosen_at(seen, mentions) or heaviest.origin[-1]
        return Suspect(site, cost, evidence, self.rewrites(seen, mentions))

    def mentions(self, source: Source) -> list[Any]:
        def spelling(node: Any) -> Any:
            return node.value if isinstance(node, ast.Constant) else getattr(node, "attr", None)

        found = [node for node in find(source.tree, ast.expr) if spelling(node) in self.spellings]
        # A key, or a value that is compared or offered as a choice, does not pick the dtype.
        return [node for node in found if not self.is_label(source, node)]

    @staticmethod
    def is_label(source: Source, node: Any) -> bool:
        parent = source.parent(node)
        listed = isinstance(node, ast.Constant) and isinstance(parent, ast.List | ast.Tuple)
        return listed or isinstance(parent, ast.Compare) or node in getattr(parent, "keys", ())

    def chosen_at(self, seen: Evidence, mentions: list[tuple[Source, Any]]) -> Site | None:
        """The mention on the line that set the model's dtype, or the one that gave a name there its value."""
        for event in seen.events(self.id, "asked") + seen.events(self.id, "autocast"):
            site = event.stack[-1]
            statement = seen.source(site).at(site, ast.Call) or seen.source(site).statement(site)
            used = {last_name(node) for node in find(statement, ast.expr)}
            for source, node in mentions:
                if source.file == site.file and node in ast.walk(statement):
                    return Site(site.file, node.end_lineno)
            for source, node in mentions:
                holder = source.enclosing(node, ast.stmt)
                if used & {last_name(target) for target in getattr(holder, "targets", ())} - {""}:
                    return source.site(node)
            if event.detail[0] == "asked" or not mentions:
                return site
        return next((source.site(node) for source, node in mentions or _conversions(seen)), None)

    def rewrites(self, seen: Evidence, mentions: list[tuple[Source, Any]]) -> Iterator[Rewrite]:
        title = "compute in float32"
        casts = [(seen.source(e.stack[-1]), e.stack[-1]) for e in seen.events(self.id, "autocast")]
        calls = [(source, call) for source, site in casts if (call := source.at(site, ast.Call))]
        if calls:
            yield Rewrite(
                title, [source.set_keyword(call, "enabled", "False") for source, call in calls], True
            )
        edits = []
        for source, node in mentions:
            old: Any = node.value if isinstance(node, ast.Constant) else node.attr
            is_method = getattr(source.parent(node), "func", None) is node and old == "bfloat16"
            edits.append(
                Edit(source.file, *_last(source, node, old), "float" if is_method else self.spellings[old])
            )
        yield Rewrite(title, edits, True)
        for source, call in _conversions(seen):
            if keyword(call, "requires_grad"):  # a converted copy would be no leaf
                torch, imports = source.module("torch")
                edits = [*edits, *imports, source.set_keyword(call, "dtype", f"{torch}.float32")]
            else:
                name = source.unused("in_float32")
                edits = [
                    *edits,
                    *source.through(call, name),
                    source.at_start(_HELPER.format(name, source.tab)),
                ]
        yield Rewrite(title, edits, True)


def _conversions(seen: Evidence) -> list[tuple[Source, ast.Call]]:
    """The calls through which NumPy's arrays bring their dtype with them."""
    calls = [(source, call) for source in seen.sources() for call in find(source.tree, ast.Call)]
    untyped = [(source, call) for source, call in calls if not keyword(call, "dtype")]
    return [pair for pair in untyped if last_name(pair[1]) in ("from_numpy", "tensor", "as_tensor")]


def _last(source: Source, node: ast.AST, word: str) -> tuple[int, int]:
    start = source.text.rindex(word, *source.span(node))
    return start, start + len(word)
