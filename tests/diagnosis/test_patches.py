import ast
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speedgap.diagnosis import notebook
from speedgap.diagnosis.outlining import decorate
from speedgap.diagnosis.program import Program
from speedgap.diagnosis.source import Source, apply_edits, find

TEXT = "import gc\nfor i in range(3):  # é\n\tx = 'ü', print( i )\n\tgc.collect()\nprint('\f')"
FIXED = "import gc\nfor i in range(3):  # é\n\tx = 'ü', print( i, end='' )\n\tpass\n\tpass\nprint('\f')"


def edits(source):
    _, shown, collect, _ = find(source.tree, ast.Call)
    return [
        source.set_keyword(shown, "end", "''"),
        source.replace_lines([source.parent(collect)], "pass\npass"),
    ]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: f"{text}\n".encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}\n".encode("latin-1"),
    ],
    ids=["no last newline", "mark", "CRLF", "latin-1"],
)
def test_a_patch_keeps_the_file_as_it_was_saved(write, git_apply, save):
    script = write("sub folder/entraîne.py", save(TEXT))
    program = Program.load(script)
    git_apply(program.patch(edits(program.source(program.script))))
    assert script.read_bytes() == save(FIXED)


@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {"indent": 2}, {}])
def test_a_patch_to_a_notebook_touches_only_the_cell(write, git_apply, layout):
    def saved(code):
        sources = [
            ("markdown", '# "source": []'),
            ("code", "%matplotlib inline\n!ls"),
            ("code", f"%%time\n{code}"),
        ]
        cells = [
            {"cell_type": kind, "metadata": {}, "source": text.replace("\f", "").splitlines(True)}
            for kind, text in sources
        ]
        return json.dumps({"cells": cells, "nbformat": 4}, **layout).replace("\n", "\r\n").encode("utf-8-sig")

    program = Program.load(path := write("a b.ipynb", saved(TEXT)))
    source = program.source(program.script)
    assert str(program.place(source.site(find(source.tree, ast.For)[0]))) == "a b.ipynb, cell 3, line 3"
    git_apply(program.patch(edits(source)))
    assert path.read_bytes() == saved(FIXED)


@pytest.mark.parametrize(
    ("cell", "python"),
    [
        (
            "%time x = f()\n!pip install a \\\n  b\nif x:\n    %matplotlib inline",
            "x = f()\npass\n\nif x:\n    pass",
        ),
        ("files = !ls\ny = %time f()\nlen?", "files = []\ny = f()\npass"),
        ("%%bash\nrm x", "# %%bash\n# rm x"),
        ("s = '''\n%d items\n!'''\nz = (1\n%n)\nb = a != c", None),
    ],
)
def test_magics(cell, python):
    assert notebook.cell_as_python(cell) == (python or cell)


@pytest.mark.parametrize(
    "call", ["f()", "f(a,)", "f((a))", "f(a, k=(1))", "f(\n    a,  # )\n)", "f(g(a), k=2)"]
)
def test_setting_a_keyword(call):
    source = Source("x.py", call)
    edited = ast.parse(apply_edits(call, [source.set_keyword(source.tree.body[0].value, "k", "7")]))
    assert [(pair.arg, pair.value.value) for pair in edited.body[0].value.keywords] == [("k", 7)]


VARIABLES = st.sampled_from("abc")
BRANCHES = st.sampled_from(["", "", "if i == 1: "])
STATEMENTS = st.builds(
    "{}{} {} {} + {} + i".format, BRANCHES, VARIABLES, st.sampled_from(["=", "+="]), VARIABLES, VARIABLES
)


@given(st.lists(STATEMENTS, min_size=1, max_size=5), st.integers(0, 4), st.integers(1, 5), st.booleans())
def test_outlining_keeps_the_meaning(statements, start, length, in_function):
    lines = [
        "a, b, c = 1, 2, 3",
        "for i in range(3):",
        *(f"    {line}" for line in statements),
        "seen.append((a, b, c))",
    ]
    text = "\n".join(["def main():", *(f"    {line}" for line in lines), "main()"] if in_function else lines)
    source = Source("x.py", text)
    body = find(source.tree, ast.For)[0].body
    outlined = apply_edits(text, decorate(source, body[start % len(body) :][:length], "same").edits)
    seen = []
    for code in (text, outlined):
        exec(code, {"seen": seen, "same": lambda function: function})
    assert "@same" in outlined and seen[0] == seen[1]


def test_overlapping_edits_are_refused():
    source = Source(str(Path("x.py")), "f(a)")
    call = source.tree.body[0].value
    with pytest.raises(SyntaxError, match="overlap"):
        apply_edits("f(a)", [source.replace(call, "b"), source.replace(call.args[0], "c")])
