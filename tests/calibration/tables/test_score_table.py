"""Reading and writing score tables."""

import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from demur_calibration.tables import table as limits
from demur_calibration.tables.score_table import read_score_table
from demur_core.errors import BadInput

LABELS = ("non-tumor", "tumor")
CANONICAL_CSV = "y_true,y_pred,confidence,patient\n0,0,0.91,007\n1,1,0.5,B\n1,0,0.625,B\n"


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, labels=None):
        path = tmp_path / "upload"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_score_table(path, labels)

    return read_content


def assert_is_canonical(table):
    assert table.y_true.tolist() == [0, 1, 1]
    assert table.y_pred.tolist() == [0, 1, 0]
    assert table.confidence.tolist() == [0.91, 0.5, 0.625]
    assert table.columns == ("patient",)
    assert table.get_required_column("Patient").tolist() == ["007", "B", "B"]


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV,
        "\ufeff" + CANONICAL_CSV,
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("\n", "\n\n"),
        CANONICAL_CSV.replace("\n", ",,\n"),
        CANONICAL_CSV + ",,,\n  \n",
        CANONICAL_CSV.rstrip(),
        CANONICAL_CSV.upper(),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", " , "),
        CANONICAL_CSV.replace(",", ";").replace(".", ","),
        CANONICAL_CSV.replace("0.91", "91 %"),
        CANONICAL_CSV.replace("confidence", "Kappa").replace("y_true", "Y True"),
        'Scores, 5" screen\n\nsep=,\n' + CANONICAL_CSV,
        CANONICAL_CSV.replace("\n1,1,", "\nTRUE,Tumor,").replace("\n0,0,", "\nNon_Tumor,0.0,"),
    ],
)
def test_csv_dialects_parse_identically(read_content, content):
    assert_is_canonical(read_content(content, LABELS))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "No header"),
        ("truth,guess\n1,1\n", "starts with 'truth', 'guess'"),
        ("y_true,y_pred\n1,1\n", "or y_true and probability"),
        ("y_true,confidence\n1,1\n", "no column 'y_pred'"),
        ("y_true,probability\n", "no rows"),
        ("y_true,probability,Y_TRUE\n1,1,0\n", "Two columns"),
        ("y_true,y_pred,kappa,confidence\n1,1,1,1\n", "both confidence and kappa"),
        ("y_true,probability\n1,0.5\n\n1,0,93\n", "Line 4 has 3 cells"),
        ("y_true,probability\n1,0,93\n1,0,93\n", "Line 2 has 3 cells"),
        ('y_true,probability,note\n1,0.5,"open\n1,0.5,x\n', "Line 2 has a stray quote"),
        ('y_true,note,probability\n1,""a",0.1\n1,a",0.2\n', "Line 2 has a stray quote"),
        ("Title\ny_true,probability\n\n1,1.2\n", "Line 4: probability is '1.2'"),
        ("y_true,probability\n1,high\n1,\n", r"Line 2 \(and 1 more\): probability is 'high'"),
        ("y_true,y_pred,kappa\n1,1,inf\n", "finite"),
        ("y_true,probability\n,0.4\n", "Line 2: y_true is empty"),
        ("y_true,probability\ncat,0.4\ndog,0.4\n", "'cat', 'dog', so it is not clear"),
        ("y_true,probability\n1,0.4\n2,0.4\n", "Line 3: y_true is '2'"),
        ("y_true,probability\n1,0.4\n0,0.4\n-1,0.4\n", "more than two classes"),
        ("y_true;y_pred;kappa\n1;1;1,234\n", "decimals or thousands"),
        ("y_true;y_pred;kappa\n1;1;1.234\n1;1;0,5\n", "Line 3.*mixes points and commas"),
        ("y_true,y_pred,probability\n0,0,0.9\n", "contradicts y_pred"),
        ("y_true,probability,model\n0,0.9,a\n0,0.9,b\n", "Line 3: model is 'b'"),
        ("y_true,probability,site\n0,0.9,Liège\n".encode("cp1252"), "Line 2 is not UTF-8"),
        (b"PAR1 cut short", "damaged"),
        (b"PK\x03\x04 cut short", "damaged"),
    ],
)
def test_invalid_table_is_rejected_with_cause(read_content, content, message):
    with pytest.raises(BadInput, match=message):
        read_content(content)


def test_a_probability_becomes_a_prediction_and_a_softmax_confidence(read_content):
    table = read_content("y_true,probability\n-1,0.25\n1,0.875\n")
    assert (table.y_true.tolist(), table.y_pred.tolist()) == ([0, 1], [0, 1])
    assert (table.confidence.tolist(), table.kind) == ([0.75, 0.875], "softmax")


def test_a_row_with_a_reason_is_kept_and_has_no_confidence(read_content):
    table = read_content("y_true,y_pred,confidence,reason\n1,NA,NA,blank\n0,1,,blur\n1,1,0.8,NA\n")
    assert table.y_true.tolist() == [1, 0, 1]
    np.testing.assert_equal(table.confidence, [np.nan, np.nan, 0.8])


def test_label_names_take_precedence_except_in_scored_table(read_content):
    assert read_content("y_true,probability\n1,0.1\n2,0.9\n", ("1", "2")).y_true.tolist() == [0, 1]
    scored = "y_true,probability,model\n0,0.1,abc\n1,0.9,abc\n"
    assert read_content(scored, ("1", "0")).y_true.tolist() == [0, 1]


def test_error_names_line_of_empty_required_cell(read_content):
    with pytest.raises(BadInput, match="Line 3: patient is empty"):
        read_content(CANONICAL_CSV.replace("0.5,B", "0.5,")).get_required_column("patient")


def test_a_workbook_keeps_every_digit_and_its_row_numbers(tmp_path):
    path = tmp_path / "scores.xlsx"
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Read me")
        workbook.add_worksheet("Empty")
        sheet = workbook.add_worksheet("Scores")
        sheet.write(1, 1, "A title")
        sheet.write_row(3, 1, ["y_true", "y_pred", "confidence", "patient", "site"])
        sheet.write_row(4, 1, [True, 1, 0.9999999999991234, "007", "A"])
        sheet.write_row(6, 1, [False, 0, "0.5", 12])
    table = read_score_table(path)
    assert table.y_true.tolist() == [1, 0]
    assert table.confidence.tolist() == [0.9999999999991234, 0.5]
    assert table.get_required_column("patient").tolist() == ["007", "12"]
    with pytest.raises(BadInput, match="Line 7: site"):
        table.get_required_column("site")


@pytest.mark.parametrize(("cell", "message"), [("A5", "each hold"), ("XFD99999", "stray cells")])
def test_workbook_with_two_tables_or_huge_range_is_rejected(tmp_path, cell, message):
    with xlsxwriter.Workbook(tmp_path / "two.xlsx") as workbook:
        for sheet in (workbook.add_worksheet(), workbook.add_worksheet()):
            sheet.write_row(0, 0, ["y_true", "probability"])
            sheet.write(cell, 1)
    with pytest.raises(BadInput, match=message):
        read_score_table(tmp_path / "two.xlsx")


def test_quotes_and_line_breaks_in_notes_lose_no_row(read_content):
    table = read_content(
        'y_true,note,probability\n1,5" wide,0.1\n0,"two\nlines",0.2\n1,6" wide,0.3\n'
    )
    assert table.get_required_column("note").tolist() == ['5" wide', "two\nlines", '6" wide']


def test_corrupt_workbook_is_rejected(read_content, tmp_path):
    read_content(CANONICAL_CSV).write(tmp_path / "t.xlsx")
    content = (tmp_path / "t.xlsx").read_bytes()
    with pytest.raises(BadInput, match="damaged"):
        read_content(content[:50] + bytes(range(200)) + content[250:])


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_TABLE_BYTES + 1)
    with pytest.raises(BadInput, match="larger than the limit"):
        read_score_table(tmp_path / "huge.csv")


def test_typed_parquet_columns_are_read(tmp_path):
    frame = pl.DataFrame({"y_true": [True, False], "probability": [0.75, 0.5], "patient": [4, 5]})
    frame.cast({"probability": pl.Float32}).write_parquet(tmp_path / "t.parquet")
    table = read_score_table(tmp_path / "t.parquet")
    assert (table.y_true.tolist(), table.confidence.tolist()) == ([1, 0], [0.75, 0.5])
    assert table.get_required_column("patient").tolist() == ["4", "5"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    confidence=st.floats(allow_nan=False, allow_infinity=False),
    note=st.text(alphabet='=+-@",;\tab1é', min_size=1).map(str.strip).filter(bool),
)
def test_write_and_read_round_trip_exactly(tmp_path_factory, suffix, confidence, note):
    directory = tmp_path_factory.mktemp("round-trip")
    columns = {"y_true": [1], "y_pred": [0], "kappa": [confidence], "My Note": [note]}
    pl.DataFrame(columns).write_parquet(directory / "in.parquet")
    read_score_table(directory / "in.parquet").write(directory / f"out{suffix}")
    table = read_score_table(directory / f"out{suffix}")
    assert (table.confidence.tolist(), table.get_required_column("my_note").tolist()) == (
        [confidence],
        [note],
    )


def test_text_is_never_written_as_a_formula(read_content, tmp_path):
    table = read_content("y_true,y_pred,kappa,=note\n1,1,-0.5,=1+1\n1,1,-0.5,-2.5\n")
    table.write(tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == [
        "y_true,y_pred,confidence,'=note",
        "1,1,-0.5,'=1+1",
        "1,1,-0.5,-2.5",
    ]
    table.write(tmp_path / "out.xlsx")
    with zipfile.ZipFile(tmp_path / "out.xlsx") as workbook:
        assert b"<f>" not in workbook.read("xl/worksheets/sheet1.xml")


def test_notes_in_a_column_named_reason_cannot_hide_errors(read_content):
    with pytest.raises(BadInput, match=r"Line 3: reason is 'discordant'.*rename"):
        read_content("y_true,y_pred,confidence,reason\n1,1,0.9,\n1,0,0.9,discordant\n")


def test_a_probability_outside_its_range_by_rounding_is_clipped(tmp_path):
    (path := tmp_path / "t.csv").write_text("y_true,probability\n1,1.0000000000000002\n0,-1e-17\n")
    table = read_score_table(path)
    assert (table.y_pred.tolist(), table.confidence.tolist()) == ([1, 0], [1, 1])
    path.write_text("y_true,probability\n1,1.001\n")
    with pytest.raises(BadInput, match="between 0 and 1"):
        read_score_table(path)


def test_r_row_names_are_rejected_with_hint(tmp_path):
    (path := tmp_path / "t.tsv").write_text('"y_true"\t"probability"\n"1"\t1\t0.9\n"2"\t0\t0.2\n')
    with pytest.raises(BadInput, match=r"row\.names = FALSE"):
        read_score_table(path)


def test_labels_match_in_any_unicode_form(tmp_path):
    content = "y_true,probability\nbe\u0301nin,0.1\n\uff4dalin,0.9\n"
    (path := tmp_path / "t.csv").write_text(content, encoding="utf-8")
    assert read_score_table(path, ("b\u00e9nin", "malin")).y_true.tolist() == [0, 1]
