"""No spec is skipped in silence, and no other project's file is taken for one."""

import pytest

from opgraph.errors import SpecError
from opgraph.testing.spec_finding import cases_in, is_spec, unknown_ops

CASE = '[[case]]\ninputs = ["float32[N]"]\noutputs = ["float32[N]"]\n'
SPELLINGS = [
    f'op = "Relu"\n{CASE}',
    f"'op' = 'Relu'\n{CASE.replace('[[case]]', '[[ case ]]')}",
    '"op" = "R\\u0065lu"\ncase = [{ inputs = ["float32[N]"], outputs = ["float32[N]"] }]',
    f'op = """Relu"""\n{CASE}'.replace("\n", "\r"),
]
SLIPS = [
    f'Op = "Relu"\n{CASE}',
    f"op = Relu\n{CASE}",
    f'op = "Relu"\n{CASE}requires = [',
    f'op = "Relu"\n{CASE.replace("case", "cases")}',
    f'op = "Relu"\n{CASE.replace("[N]", "(N)")}',
    f'op = "Relu" # \xe9\n{CASE}',
    f'op = "relu"\n{CASE}',
    'op = "Relu"',
    CASE,
]
FOREIGN = [
    '[[case]]\nname = "login"',
    'op = "login"\n[[case]]\ninputs = ["ann"]\noutputs = ["ok"]',
    'op = "Add"\n[[case]]\ninputs = [1, 2]\noutputs = [3]',
    'op = "GET"',
    '[columns]\nprice = "float32[3]"',
    "not TOML [case",
    "",
]


@pytest.fixture
def write(tmp_path):
    def write(text, name="some.toml", encoding="latin-1"):
        (tmp_path / "specs").mkdir(exist_ok=True)
        (tmp_path / "specs" / name).write_bytes(text.encode(encoding))
        return tmp_path / "specs" / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", SPELLINGS)
def test_any_spelling_of_toml_is_found(write, text, encoding):
    file = write(text, encoding=encoding)
    assert is_spec(file)
    assert [case.path for case in cases_in([file.parent, file], "Relu")] == [file]
    assert cases_in([file.parent], "Abs") == []


@pytest.mark.parametrize("text", SLIPS)
def test_a_spec_with_a_slip_is_an_error(write, text):
    file = write(text)
    assert is_spec(file)
    with pytest.raises(SpecError, match=r"some\.toml"):
        cases_in([file.parent], "Relu")


@pytest.mark.parametrize("text", FOREIGN)
def test_another_projects_file_is_left_alone(write, text):
    file = write(text)
    assert not is_spec(file)
    assert cases_in([file.parent], "Relu") == [] and unknown_ops([file.parent]) == {}


def test_a_misspelt_operator_is_an_error_or_is_listed(write):
    file = write(f'op = "Rleu"\n{CASE}', "relu.toml")
    with pytest.raises(SpecError, match="unknown operator 'Rleu'; did you mean 'Relu'"):
        cases_in([file.parent], "Relu")
    assert cases_in([file.parent], "Abs") == [] and unknown_ops([file.parent]) == {file: "Rleu"}


def test_pytest_runs_the_specs_and_nothing_else(pytester):
    pytester.mkdir("specs")
    for number, text in enumerate(SPELLINGS):
        (pytester.path / f"ours{number}.toml").write_text(text)
    for number, text in enumerate(FOREIGN):
        (pytester.path / "specs" / f"theirs{number}.toml").write_text(text)
    items, recorder = pytester.inline_genitems()
    assert [item.path.stem for item in items] == [f"ours{number}" for number in range(len(SPELLINGS))]
    assert not recorder.getfailedcollections()
