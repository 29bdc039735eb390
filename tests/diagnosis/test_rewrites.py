"""A rewrite that passes a trial of the first steps, and names no assumption, is right in all later ones.

Each script runs here, in this process, for `STEPS` steps. Something happens at step `LATE`, after the trial.
The comment `# here` marks the line to rewrite.
"""

import ast
import random
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from speedgap.diagnosis.causes import (
    _recompiling,
    _tensorflow,
    _vectorising,
    dense_embedding_grad,
    dispatch_overhead,
    gc_in_loop,
    growing_concat,
    host_copy,
    host_sync,
    indexing_backward,
    list_to_tensor,
    per_item_loading,
    predict_in_loop,
    threads,
)
from speedgap.diagnosis.child.contents import Reader
from speedgap.diagnosis.evidence import Evidence
from speedgap.diagnosis.outlining import decorate
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.records import END, Event, Observation, Op, Sample, Snapshot
from speedgap.diagnosis.source import Rewrite, find, last_name
from speedgap.diagnosis.verification import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRIAL_STEPS, LATE, ALL_STEPS = 3, 6, 12
IMPORTS = "import gc\nimport numpy as np\nimport torch\n"


class Case:
    def __init__(self, write, text):
        self.text = IMPORTS + textwrap.dedent(text)
        self.program = Program.load(write("train.py", self.text))
        self.source = self.program.source(self.program.script)
        self.seen = Evidence(self.program, Observation())

    def nodes(self, kind, *called):
        marked = [x for x in find(self.source.tree, kind) if "# here" in self.source.lines[x.lineno - 1]]
        return [node for node in marked if not called or last_name(node) in called]

    def sites(self, kind, *called):
        return [self.source.site(node) for node in self.nodes(kind, *called)]

    def saw(self, site, name, dtype):
        self.seen.ops.append(Op(name, "movement", (site,), (site,), "", (), (), dtype, "cpu", (), None))

    def patched(self, rewrite):
        return self.program.edited(rewrite.edits).get(self.program.script, self.text)

    def offered(self, rewrites):
        """The titles of those that a long run would be given. Each is checked to the end."""
        titles = []
        for rewrite in rewrites:
            text = self.patched(rewrite)
            if text != self.text and not rewrite.assumes and self.verdict(rewrite, TRIAL_STEPS).same:
                verdict = self.verdict(rewrite, ALL_STEPS)
                assert verdict.same, f"{verdict.detail}\n{text}"
                titles.append(rewrite.title)
        return list(dict.fromkeys(titles))

    def verdict(self, rewrite, steps):
        original = run(self.text, steps)
        try:
            patched = run(self.patched(rewrite), steps)
        except Exception as error:
            return SimpleNamespace(same=False, detail=repr(error))
        return verify(patched, original, original, rewrite)


def run(text, steps):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    scope = {"__name__": "__main__", "STEPS": steps, "LATE": LATE, "same": lambda function: function}
    exec(text, scope)
    variables = {("", name): Reader(4096).read(x) for name, x in scope.items() if not name.startswith("__")}
    return Observation(finished=True, snapshots={END: Snapshot(variables)})


@pytest.fixture
def case(write):
    return lambda text: Case(write, text)


def cases(**scripts):
    return pytest.mark.parametrize(("text", "expected"), scripts.values(), ids=scripts)


JOINED, ROOM = "collect the pieces, and join them once", "grow into spare room"


@cases(
    piece_is_changed_in_place=(
        """
        state, history = np.zeros(3), np.empty((0, 3))
        for step in range(STEPS):
            state += step >= LATE
            history = np.vstack([history, state])  # here
        """,
        [JOINED, ROOM],
    ),
    scaled_afterwards=(
        """
        rows = torch.empty(0, 2)
        for step in range(STEPS):
            rows = torch.cat([rows, torch.rand(1, 2)], dim=0)  # here
        rows /= 2
        """,
        [JOINED],
    ),
    read_now_and_then=(
        """
        losses, means = np.empty(0), []
        for step in range(STEPS):
            losses = np.append(losses, step / 2)  # here
            if step == LATE:
                means.append(losses.mean())
        """,
        [ROOM],
    ),
    read_by_a_function=(
        """
        def report():
            return len(rows)
        rows, sizes = np.empty((0, 2)), []
        for step in range(STEPS):
            rows = np.concatenate([rows, np.ones((1, 2))])  # here
            sizes.append(step == LATE and report())
        """,
        [ROOM],
    ),
    an_old_value_is_kept_and_the_new_one_changed=(
        """
        def decay(values):
            values *= 0.5
        rows, best = torch.ones(1, 2), None
        for step in range(STEPS):
            if step == LATE:
                best = rows
            rows = torch.cat([rows, torch.rand(1, 2)])  # here
            if step > LATE:
                decay(rows[:2])
        """,
        [],
    ),
    an_attribute=(
        """
        class Log:
            def __init__(self):
                self.rows = None
            def add(self, x):
                self.rows = x if self.rows is None else torch.cat((self.rows, x), 1)  # here
        log = Log()
        for step in range(STEPS):
            log.add(torch.full((2, 1), step if step < LATE else step / 3))
        """,
        [ROOM],
    ),
    needs_gradients_later=(
        """
        w, rows = torch.ones(1, requires_grad=True), torch.zeros(1)
        loss = 0
        for step in range(STEPS):
            rows = torch.cat([rows, w * step if step >= LATE else torch.ones(1)])  # here
            loss = loss + rows.square().sum() + w.sum()
        (gradient,) = torch.autograd.grad(loss, w)
        """,
        [ROOM],
    ),
    left_by_an_error=(
        """
        rows = np.empty(0)
        try:
            for step in range(STEPS):
                rows = np.append(rows, 1 / (LATE - step))  # here
        except ZeroDivisionError:
            pass
        """,
        [ROOM],
    ),
)
def test_growing(case, text, expected):
    script = case(text)
    sites = script.sites(ast.Call, "cat", "vstack", "append", "concatenate")
    assert script.offered(growing_concat._rewrites(script.seen, sites)) == expected


ONCE, ROWS = "copy it once, before the loop", "copy only the rows in use"
COPYING = """
    data = np.random.rand(20, 2)
    {before}
    kept = []
    for step in range(STEPS):
        if step == LATE:
            {late}
        batch = torch.tensor(data)[step : step + 4]  # here
        {use}
        kept.append(batch.sum().item())
    """


def copying(before="", late="pass", use=""):
    return COPYING.format(before=before, late=late, use=use)


@cases(
    nothing_changes=(copying(before="data -= data.mean()"), [ONCE, ROWS]),
    next_shard=(copying(late="data[:] = np.random.rand(20, 2)"), [ROWS]),
    shuffled=(copying(late="np.random.shuffle(data)"), [ROWS]),
    through_a_view=(copying(before="column = data.T[0]", late="column *= 2"), [ROWS]),
    through_its_base=(copying(before="big = np.ones((30, 2)); data = big[:20]", late="big.fill(3)"), [ROWS]),
    with_out=(copying(late="np.multiply(data, 2, out=data)"), [ROWS]),
    by_a_function=(copying(before="def refill(target): target += 1", late="refill(data)"), [ROWS]),
    by_a_callback=(
        copying(before="def refill(a): a += 1\n    hooks = [refill]", late="for hook in hooks: hook(data)"),
        [ROWS],
    ),
    by_a_lambda=(copying(before="refill = lambda a: a.fill(2)", late="refill(data)"), [ROWS]),
    as_a_global=(copying(before="def load(): global data; data = data + 1", late="load()"), [ROWS]),
    in_a_dictionary=(copying(before="shards = {'a': data}", late="shards['a'][9] = 7"), [ROWS]),
    by_a_library=(copying(before="rng = np.random.default_rng(0)", late="rng.shuffle(data)"), [ROWS]),
    through_a_tensor=(copying(before="shared = torch.from_numpy(data)", late="shared.add_(1)"), [ROWS]),
    the_copy_is_changed=(copying(use="if step >= LATE: batch.mul_(2)"), [ROWS]),
    the_copy_is_changed_by_a_model=(
        copying(
            before="class Net(torch.nn.Module):\n        def forward(self, x, noisy):\n"
            "            if noisy: x += 1\n    net = Net()",
            use="net(batch, step >= LATE)",
        ),
        [ROWS],
    ),
    made_by_a_call=(
        """
        def current():
            return np.full(3, float(step >= LATE))
        total = 0
        for step in range(STEPS):
            total = total + torch.tensor(current()).sum()  # here
        """,
        [],
    ),
    an_attribute_is_replaced=(
        """
        class Trainer:
            def __init__(self):
                self.data = np.ones(3)
            def advance(self):
                self.data = np.zeros(3)
            def fit(self):
                for step in range(STEPS):
                    if step == LATE:
                        self.advance()
                    yield torch.tensor(self.data).sum()  # here
        sums = list(Trainer().fit())
        """,
        [],
    ),
)
def test_copying(case, text, expected):
    script = case(text)
    assert script.offered(host_copy._rewrites(script.seen, script.sites(ast.Call, "tensor"))) == expected


LISTED, TOTAL = "read the whole tensor once, with tolist", "keep the running total on the device"
READING = """
    total, seen = 0, []
    for step in range(STEPS):
        values = torch.arange(4.0) + (step >= LATE) / 2
        for {head}
            {body}
        {after}
    """


def reading(head, body, after=""):
    return READING.format(head=head, body=body, after=after)


@cases(
    by_index=(reading("i in range(4):", "total += values[i].item()  # here"), [LISTED, TOTAL]),
    truncated=(reading("i in range(4):", "total += int(values[i])  # here"), [LISTED]),
    changed_on_the_way=(
        reading("i in range(4):", "seen.append(values[i].item()); values[-1] *= 1 + (step >= LATE)  # here"),
        [],
    ),
    by_item=(reading("v in values:", "seen.append(v.item() + float(v))  # here"), [LISTED]),
    the_item_is_also_a_tensor=(
        reading("v in values:", "seen.append(v.item() if step < LATE else v.exp())  # here"),
        [],
    ),
    the_item_is_used_later=(
        reading("v in values:", "seen.append(v.item())  # here", "seen.append(step >= LATE and v)"),
        [],
    ),
    the_total_is_used_on_the_way=(
        reading("v in values:", "total += (2 * v).item(); seen.append(step >= LATE and total)  # here"),
        [],
    ),
    a_large_total=(
        reading("v in values:", "total += (v + (step == LATE) * 1e9).item()  # here", "total %= 1e9"),
        [TOTAL],
    ),
)
def test_reading(case, text, expected):
    script = case(text)
    sites = script.sites(ast.Call, "item", "int")[:1]
    script.saw(sites[0], "_local_scalar_dense", "float32")
    assert script.offered(host_sync._rewrites(script.seen, sites)) == expected


SLICING = """
    w, results = torch.rand(8, 2, requires_grad=True), []
    for step in range(STEPS):
        x, h, out = w * 2, torch.zeros(2), torch.zeros(8, 2)
        {before}
        for t in {over}:
            {body}
        results.append((out.detach(), *torch.autograd.grad(out.sum() + h.sum(), w), {after}))
    """


def slicing(body, over="range(8)", before="", after=""):
    return SLICING.format(body=body.replace("\n", "\n" + " " * 12), over=over, before=before, after=after)


@cases(
    read=(slicing("h = h.tanh() + x[t]  # here"), True),
    in_chunks=(slicing("h = h + x[t : t + 2].prod(0)  # here", "range(0, 8, 2)"), True),
    in_windows=(slicing("h = h + x[t : t + 2].prod(0)  # here", "range(step >= LATE, 6, 2)"), False),
    replaced_on_the_way=(slicing("h = h + x[t]  # here\nif step >= LATE: x = x * 2"), False),
    written=(slicing("h = h + w[0]\nout[t] = h  # here"), True),
    the_value_is_reused=(slicing("h = h + w[0]\nout[t] = h  # here\nif step >= LATE: h.mul_(2)"), True),
    the_value_is_broadcast=(slicing("h = h + w[0]\nout[t] = h if step < LATE else h.sum()  # here"), True),
    the_whole_is_read=(slicing("out[t] = h + w[0]  # here\nif step >= LATE: h = out.sum(0)"), False),
    the_whole_has_another_name=(
        slicing("out[t] = w[t]  # here", before="old = out", after="step >= LATE and old.detach()"),
        False,
    ),
)
def test_slicing(case, text, expected):
    script = case(text)
    rewrites = indexing_backward._rewrites(script.seen, script.sites(ast.Subscript)[:1])
    assert bool(script.offered(rewrites)) == expected


NUMPY, STACK = "stack the items with NumPy first", "stack the tensors"
LISTING = "made = []\nfor step in range(STEPS):\n    items = {}\n    made.append({})  # here\n"


@cases(
    whole_numbers_at_first=(LISTING.format("[1, 2 if step < LATE else 2.5]", "torch.tensor(items)"), [NUMPY]),
    floats_at_first=(LISTING.format("[[1.5 if step < LATE else 2]]", "torch.tensor(items)"), [NUMPY]),
    wider_arrays_later=(
        LISTING.format("[np.ones(2, 'f4' if step < LATE else 'f8')]", "torch.as_tensor(items)"),
        [NUMPY],
    ),
    with_a_dtype=(
        LISTING.format("[torch.tensor(1.0 if step < LATE else 1)]", "torch.tensor(items, dtype=torch.float)"),
        [NUMPY, STACK],
    ),
    with_gradients=(
        LISTING.format("[torch.ones((), requires_grad=step >= LATE)]", "torch.tensor(items).requires_grad"),
        [STACK],
    ),
)
def test_listing(case, text, expected):
    script = case(text)
    (site,) = script.sites(ast.Call, "tensor", "as_tensor")
    script.saw(site, "lift_fresh", "int64")
    rewrites = list_to_tensor._rewrites(script.seen, [Sample(0, 1, (site,), (), "torch.tensor")])
    # NumPy refuses a tensor that needs gradients, which is no silent fault.
    assert script.offered(x for x in rewrites if x.title == STACK or "grad" not in text) == expected


SAMPLING = """
    net, kept = torch.nn.Linear(2, 2), []
    {before}
    for step in range(STEPS):
        xs, ys, total = torch.rand(4, 2) + 9 * (step >= LATE) * torch.eye(4, 2), torch.arange(4) % 2, 0
        for i in range(len(xs)):  # here
            {body}
        kept.append(({after}, torch.autograd.grad(total, net.weight)))
    """


def sampling(body, before="", after="total.item()"):
    return SAMPLING.format(body=body.replace("\n", "\n" + " " * 12), before=before, after=after)


@cases(
    plain=(sampling("out = net(xs[i])\ntotal = total + out.square().mean()"), {"call", "map"}),
    the_last_value_is_used=(
        sampling("out = net(xs[i])\ntotal += out.mean()", after="step >= LATE and out.tolist()"),
        {"compute"},
    ),
    a_function_looks_at_its_sample=(
        sampling(
            "total = total + net(clip(xs[i])).mean()",
            before="def clip(x): return x / 9 if x.max() > 5 else x",
        ),
        set(),
    ),
    a_label_is_ignored_later=(
        sampling(
            "total = total + loss(net(xs[i]), ys[i] - 9 * (xs[i][..., 0] > 5)).nan_to_num()",
            before="loss = torch.nn.CrossEntropyLoss(ignore_index=-9)",
        ),
        {"map"},
    ),
    the_other_branch_is_not_finite=(
        sampling(
            "out = net(xs[i]).sum(-1) ** 2 * (5 - xs[i].amax(-1))\n"
            "if out > 0:\n    total = total + out.sqrt()\nelse:\n    total = total + out"
        ),
        set(),
    ),
    weights_change_between_samples=(
        sampling(
            "out = net(xs[i])\nif step >= LATE: shrink()\ntotal = total + out.sum()",
            before="def shrink(): net.bias.data *= 0.5",
        ),
        set(),
    ),
)
def test_sampling(case, text, expected):
    script = case(text)
    rewrites = _vectorising.vectorised(script.seen.code, script.source, script.nodes(ast.For)[0])
    assert {title.split()[0] for title in script.offered(rewrites)} == expected


WHOLE = "index the data set with whole batches"
LOADING = """
    class Rows(torch.utils.data.Dataset):
        x, step = torch.rand(8, 2), 0
        def __len__(self):
            return 8
        def __getitem__(self, i):
            return {item}
    rows, kept = Rows(), []
    loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)  # here
    for rows.step in range(STEPS):
        kept += [*loader, {after}]
    """


@cases(
    plain=(LOADING.format(item="self.x[i] / 2", after="len(loader.dataset)"), [WHOLE]),
    augmented_later=(
        LOADING.format(item="self.x[i] if self.step < LATE else self.x[i].flip(0)", after=""),
        [],
    ),
    the_batch_size_is_read=(
        LOADING.format(item="self.x[i]", after="rows.step >= LATE and loader.batch_size"),
        [],
    ),
)
def test_loading(case, text, expected):
    script = case(text)
    (site,) = script.sites(ast.Call, "DataLoader")
    details = [("made", 1), ("used", 1, 4, "default_collate", "Rows", True)]
    script.seen.run.events += [Event("per-item-loading", (site,), detail, 0) for detail in details]
    assert script.offered(per_item_loading._batched(script.seen, [site])) == expected


@pytest.mark.parametrize(("more", "offered"), [("", True), (", 0", True), (", dim=1", False)])
def test_picking_rows_keeps_the_axis(case, more, offered):
    script = case(f"x = torch.ones(3, 3)\ny = torch.stack([x[i] for i in [2, 0, 1]]{more})  # here")
    assert bool(per_item_loading._index_at_once(script.source, script.sites(ast.ListComp)[0])) == offered


STEPPING = """
    w, log, best = torch.ones(2, requires_grad=True), [], None
    optimizer = torch.optim.SGD([w], 0.1)
    for step in range(STEPS):
        loss = w.square().sum()
        loss.backward()
        {line}
        optimizer.step()
        optimizer.zero_grad()
        {after}
    """


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize(
    ("line", "after"),
    [
        ("log.append(loss.item())", ""),
        ("if step >= LATE: log.append(w.sum().item())", ""),
        ("if step >= LATE: log.append(w.grad.sum().item())", ""),
        ("if step >= LATE and loss.item() > 0: optimizer.zero_grad()", ""),
        ("if step == 1: best = loss.detach()", "log.append(best)"),
        ("if step % 2: size = loss * 2; log.append(size.detach())", ""),
        ("if step == 1: late = step", "log.append(step >= LATE and late)"),
    ],
)
def test_outlining(case, line, after, in_function):
    text = textwrap.dedent(STEPPING.format(line=line, after=after))
    if in_function:
        text = f"def main():{textwrap.indent(text, '    ')}    return w, log\nresult = main()"
    script = case(text)
    rewrite = decorate(script.source, find(script.source.tree, ast.For)[0].body[:5], "same")
    if in_function and "late" in line:
        assert rewrite is None, "a local that may have no value can be neither passed nor returned"
    else:
        assert script.offered([rewrite])
        assert "@same\ndef fast_step" in script.patched(rewrite)


class Model:
    """Keras's methods, as far as the rewrite needs them."""

    def __init__(self):
        self.updates = []

    def fit(self, x, y, batch_size=32, epochs=1, verbose=1, callbacks=(), sample_weight=None):
        for start in list(range(0, len(x), batch_size)) * epochs:
            self.train_on_batch(x[start : start + batch_size], y, sample_weight)

    def train_on_batch(self, x, y, sample_weight=None):
        self.updates.append((len(x), sample_weight))


@pytest.mark.parametrize(
    ("arguments", "offered"),
    [
        ("verbose=0, epochs=1", True),
        ("batch_size=8", True),
        ("sample_weight=step >= LATE or None", True),
        ("epochs=1 + (step >= LATE)", False),
        ("callbacks=[print]", False),
        ("**{}", False),
    ],
)
def test_fitting_keeps_its_arguments_and_its_batches(case, monkeypatch, arguments, offered):
    monkeypatch.setattr(torch, "Model", Model, raising=False)
    script = case(
        f"""
        model = torch.Model()
        for step in range(STEPS):
            x = np.ones((4 if step < LATE else 40, 2))
            model.fit(x, x, {arguments})  # here
        updates = model.updates
        """
    )
    assert (
        bool(script.offered(predict_in_loop._rewrites(script.seen, script.sites(ast.Call, "fit")))) == offered
    )


@pytest.mark.parametrize("arguments", ["callbacks=[tracker]", "steps=2", "8, 0, 2", "*more"])
def test_predicting_drops_no_argument(case, arguments):
    script = case(f"y = model.predict(x, {arguments})  # here")
    assert not any(
        rewrite.edits for rewrite in predict_in_loop._rewrites(script.seen, script.sites(ast.Call))
    )


GRAPH = """
    import tensorflow as tf
    rate, table, config = 0.1, np.ones(3), Config()
    def helper(x):
        return {helper}
    def update(x):  # here
        return helper(x) * rate * table * config.scale
    for step in range(9):
        update(step)
        if step == 8:
            {late}
    """


@pytest.mark.parametrize(
    ("helper", "late", "doubtful"),
    [
        ("x", "print(step)", False),
        ("x", "rate = rate / 2", True),
        ("x", "table[0] = 0", True),
        ("x", "config.scale = 2", True),
        ("x", "layer.trainable = True", True),
        ("x * (step > 7)", "pass", True),
        ("x + np.random.rand()", "pass", True),
    ],
)
def test_a_graph_freezes_python_values(case, helper, late, doubtful):
    script = case(GRAPH.format(helper=helper, late=late))
    rewrite = decorate(script.source, script.nodes(ast.FunctionDef)[0].body, "tf.function")
    assert bool(_tensorflow.with_frozen_values(script.seen, rewrite).assumes) == doubtful


@pytest.mark.parametrize(("inner", "moved"), [("net", True), ("nets[i]", False), ("net, mode=mode", False)])
def test_compiling_moves_out_of_a_loop_only_what_is_the_same_in_each_pass(case, inner, moved):
    script = case(f"for i, mode in modes:\n    fast = torch.compile({inner})  # here\n    fast(i)")
    assert bool(_recompiling.hoisted(script.source, script.nodes(ast.Call)[0])) == moved


@pytest.mark.parametrize(
    ("statement", "removed"),
    [
        ("os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'", True),
        ("os.environ.update(OMP_NUM_THREADS='1', CUDA_VISIBLE_DEVICES='0')", False),
        ("count = os.environ.setdefault('OMP_NUM_THREADS', '1')", False),
    ],
)
def test_only_the_thread_count_is_unset(case, statement, removed):
    script = case(f"{statement}  # here")
    assert bool(threads._unset(script.source, script.nodes(ast.stmt)[0])) == removed


@pytest.mark.parametrize(
    ("text", "offered"),
    [("gc.collect()", True), ("freed = gc.collect()", False), ("gc.disable(); gc.collect()", False)],
)
def test_a_collection_stays_if_it_is_relied_on(case, text, offered):
    script = case(f"{text}  # here")
    (rewrite,) = gc_in_loop._rewrites(script.seen, script.sites(ast.Call, "collect"))
    assert bool(rewrite.edits and not rewrite.assumes) == offered


@pytest.mark.parametrize(
    ("options", "carried"),
    [("0.1, (0.8, 0.9), eps=1e-3", "betas=(0.8, 0.9), eps=1e-3"), ("amsgrad=True", "")],
)
def test_the_tables_optimizer_gets_every_option(case, options, carried):
    script = case(f"optimizer = torch.optim.Adam(model.parameters(), {options})  # here")
    edits = dense_embedding_grad._split(script.source, script.nodes(ast.Assign)[0])
    assert carried in script.patched(Rewrite("", edits)) and bool(edits) == bool(carried)


@pytest.mark.parametrize(
    ("text", "assumes"),
    [("", [""]), ("fit(callbacks=theirs)", ["callback"]), ("def on_train_batch_end(): pass", [])],
)
def test_steps_are_not_grouped_behind_a_callbacks_back(case, text, assumes):
    script = case(f"model.compile('sgd')  # here\n{text}")
    script.seen.step = SimpleNamespace(in_library=True)
    script.seen.run.events.append(Event("dispatch-overhead", tuple(script.sites(ast.Call)), ("compile",), 0))
    rewrites = dispatch_overhead._in_tensorflow(script.seen)
    assert ["callback" * ("callback" in rewrite.assumes) for rewrite in rewrites] == assumes


def test_a_module_that_was_never_seen_to_run_is_read_too(case, write):
    write("tools/shards.py", "def refill(target):\n    target[:] = 0")
    script = case(copying(before="from tools.shards import refill", late="refill(data)"))
    hoisted, _ = host_copy._rewrites(script.seen, script.sites(ast.Call, "tensor"))
    assert not hoisted.edits
