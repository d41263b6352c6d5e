import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlkit import InputError
from rlkit.files.csv_tables import read_table

NAMES = ["007", "NA", "창고 1", "=1+1"]
CLEAN = "from,to,cost,one_way\n007,NA,1.5,yes\nNA,창고 1,1234.25,no\n창고 1,=1+1,2,\n"


def read_columns(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "table.csv"
    path.write_bytes(text.encode(encoding))
    table = read_table(path, ("from", "to"), ("cost", "one_way"), ("cost",), {"cost": ["distance"]})
    return (
        table.get_texts("from"),
        table.get_texts("to"),
        list(table.parse_numbers("cost")),
        list(table.parse_flags("one_way")),
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace("1.5", "1,5").replace("1234.25", "1.234,25"),
        CLEAN.replace("1234.25", '"1,234.25"'),
        CLEAN.replace("1.5", '"1,5"').replace("1234.25", '"1\N{NO-BREAK SPACE}234,25"'),
        CLEAN.replace(",", " , "),
        CLEAN.replace("NA", "\uff2e\uff21\u200b", 1),
        CLEAN.replace("\n", ",,\n,,,,,\n\n"),
        "sep=,\nAisles, from north to south\n\n" + CLEAN,
        CLEAN.replace("from,to,cost,one_way", "FROM,To,Cost,One Way").replace("yes", "TRUE"),
        CLEAN.replace("창고", "\u110e\u1161\u11bc\u1100\u1169", 1),
        "note,one-way,cost,to,from\nx,1,15e-1,NA,007\n,0,1234.25,창고 1,NA\n,,2,=1+1,창고 1",
    ],
)
def test_csv_dialects_parse_identically(text, tmp_path):
    assert read_columns(tmp_path, text) == (
        NAMES[:3],
        NAMES[1:],
        [1.5, 1234.25, 2],
        [True, False, False],
    )


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (",", ["1.234", "2"], [1.234, 2]),
        (";", ["1,234", "2"], [1.234, 2]),
        (";", ["1.234", "2.5"], [1.234, 2.5]),
        (";", ["1.234", "2,5"], [1234, 2.5]),
        (",", ['"1,234"', "2.5"], [1234, 2.5]),
        (",", ["4.243E+00", "1 234.567", "1'234.567"], [4.243, 1234.567, 1234.567]),
        (";", ["4,243e1", "1 234,567", "1.234.567"], [42.43, 1234.567, 1234567]),
        (";", ["1.234", "2"], None),
        (",", ['"1,234"', "2"], None),
        (";", ["1,234", "2,5", "3.5"], None),
    ],
)
def test_ambiguous_decimal_mark_is_inferred_or_rejected(separator, cells, values, tmp_path):
    text = "\n".join(
        separator.join(row) for row in [("from", "to", "cost"), *(("a", "b", c) for c in cells)]
    )
    if values:
        assert read_columns(tmp_path, text)[2] == values
    else:
        with pytest.raises(InputError, match=r"line 2: cost = '1.234' is ambiguous"):
            read_columns(tmp_path, text)


@given(
    st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=5),
    st.sampled_from(["", ".3f", ".3E", "_.3f", "_.1f"]),
    st.booleans(),
)
def test_numbers_round_trip(tmp_path_factory, values, style, continental):
    cells = [format(value, style) for value in values]
    values = [float(cell) for cell in cells]
    text = "from,to,cost\n" + "".join(f"a,b,{cell}\n" for cell in cells).replace("_", " ")
    text = text.replace(",", ";").replace(".", ",") if continental else text
    assert read_columns(tmp_path_factory.mktemp("table"), text)[2] == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header row"),
        ("from,cost\na,1", "Missing: to"),
        ("from,to,cost\n", "no rows"),
        ("from,to,to\na,b,c", "'to' appears twice"),
        ("from,to,cots\na,b,1", "is the column 'cots' the cost"),
        ("from,to,Distance\na,b,1", "is the column 'Distance' the cost"),
        ("from,to,cost\na,b,1,5", "line 2: 4 cells under 3 headings"),
        ("from,to,cost\n\na,,1", "line 3: to is empty"),
        ("from,to,cost\na,b,nan", "cost = 'nan' is not a number"),
        ("from,to,cost\na,b,1_0", "is not a number"),
        ("from,to,cost\na,b,1e999", "too large"),
        ("from,to,cost,one_way\na,b,1,maybe", "should be yes or no"),
        ('from,to,cost\na,"b,1\nb,c,1\n', "quote"),
    ],
)
def test_malformed_csv_error_names_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read_columns(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-16", "cp949"])
def test_non_utf8_encodings_are_rejected(encoding, tmp_path):
    with pytest.raises(InputError, match="not UTF-8"):
        read_columns(tmp_path, CLEAN, encoding)
