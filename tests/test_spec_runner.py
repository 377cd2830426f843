import textwrap

import pytest

from opgraph.cli import main

OPERATOR = """
import opgraph as og

@og.register_op("Halve")
class Halve(og.Primitive):
    "Every other element."

    start: int = 0

    def infer_shape(self, ctx, x):
        ctx.require(x.rank == 1, "x must be a vector")
        return (SIZE,)

@og.register_kernel("Halve", dtypes=["float32"])
def halve(xp, op, x):
    return x[::2]
"""
SPEC = """op = "Halve"

[[case]]
name = "symbolic"
inputs = ["float32[N]"]
outputs = ["float32[(N + 1)//2]"]

[[case]]
name = "matrix"
inputs = ["float32[2, 2]"]
error = "vector"
"""


@pytest.fixture
def spec(tmp_path, capsys):
    def run(text=SPEC, size="(x.shape[0] + 1) // 2", encoding="utf-8"):
        (tmp_path / "halving.py").write_text(OPERATOR.replace("SIZE", size))
        (tmp_path / "halve.toml").write_bytes(text.encode(encoding))
        status = main(["spec", str(tmp_path), "--import", str(tmp_path / "halving.py")])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_reads_the_same(spec, encoding):
    assert spec(SPEC.replace("\n", "\r\n"), encoding=encoding) == (0, "2 passed, 0 failed\n")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("outputs", "ouputs", "unknown key 'ouputs'; did you mean 'outputs'"),
        ('["float32[N]"]', '"float32[N]"', "inputs must be a list of strings"),
        ("float32[N]", "flaot32[N]", "did you mean 'float32'"),
        ("float32[N]", "float32(N)", "cannot read the type"),
        ("float32[N]", "float32[2] = [1]", "do not fit"),
        ("float32[N]", "float32[N] = [open('x')]", "cannot read"),
        ("(N + 1)//2", "N//2", "should be float32[N//2], but the rule gives float32[(N + 1)//2]"),
        ('//2]"]', '//2]"]\nrequires = ["N >= 1"]', "requires says [N >= 1], but the rule requires []"),
        ('//2]"]', '//2]"]\nattrs = { strat = 1 }', "did you mean 'start'"),
        ('outputs = ["float32[(N + 1)//2]"]', 'error = "vector"', "expected an error"),
        (
            'N]"]\noutputs = ["float32[(N + 1)//2]',
            '3] = [1, 2, 3]"]\noutputs = ["float32[2] = [1, 2]',
            "3.0 instead of 2.0",
        ),
    ],
)
def test_a_mistake_names_the_file_and_the_case(spec, old, new, message):
    status, output = spec(SPEC.replace(old, new))
    assert status == 1
    assert "halve.toml, case 'symbolic'" in output and message in output


def test_a_rule_that_agrees_with_its_author_is_still_held_against_the_kernel(spec):
    status, output = spec(SPEC.replace("(N + 1)//2", "max(N//2, 1)"), size="og.dims.maximum(x.shape[0] // 2, 1)")
    assert status == 1 and "with float32[0]" in output and "'halve' on cpu returned float32[0]" in output


def test_pytest_collects_a_users_specs(pytester):
    pytester.makeconftest(textwrap.dedent(OPERATOR.replace("SIZE", "(x.shape[0] + 1) // 2")))
    (pytester.mkdir("cases") / "halve.toml").write_text(SPEC.replace('"vector"', '"other words"'))
    pytester.makepyprojecttoml("[project]\nname = 'theirs'")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*halve.toml, case 'matrix': expected an error that says 'other words'*"])


def test_the_ops_command(capsys):
    assert main(["ops"]) == main(["ops", "MaxPoolWithArgmaxV2"]) == 0
    output = capsys.readouterr().out
    for part in ("UniqueWithPad", "kernel_size, strides=None", "x: floats, integers", "cpu: numba, priority 10"):
        assert part in output
    assert main(["ops", "maxpol"]) == main(["spec", "nowhere"]) == 1
    assert capsys.readouterr().err.splitlines() == [
        "error: unknown operator 'maxpol'; did you mean 'MaxPool'?",
        "error: nowhere: no such file or folder",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sizes = [{ N = 700 }]", "with float32[700]"),
        ("sizes = [{ M = 1 }]", "must give N"),
        ("sizes = { N = 1 }", "sizes must be a list of tables"),
        ("gradient = true", "Halve has no gradient"),
    ],
)
def test_a_case_may_list_sizes_and_ask_for_the_gradient(spec, line, message):
    capped = "min((N + 1)//2, 300)"
    text = SPEC.replace('(N + 1)//2]"]', f'{capped}]"]\n{line}')
    status, output = spec(text, size="og.dims.minimum((x.shape[0] + 1) // 2, 300)")
    assert status == 1 and message in output
