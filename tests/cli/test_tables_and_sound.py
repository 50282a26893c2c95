"""CSV and WAV files as people and programs save them: the same numbers, or the cause."""

import contextlib
import csv
import io
import struct
import wave

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cuprnn.convert import FileError
from cuprnn.convert._run import arrays, table

X = [[0.5, -1.25], [1234.5, 2], [-3, 0.125]]
SERIES = [[0.5], [12.25], [-3]]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("input") / "X.CSV"

    def x_in(content, width, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return arrays.given(path, width, table.Options(**options))[0]["x"].tolist()

    return x_in


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-1.25\n1234.5,2\n-3,0.125",
        "\ufeffa,b\r\n0.5,-1.25\r\n1234.5,2\r\n-3,0.125\r\n",
        "Temperatur °C;Höhe\r0,5;-1,25\r1.234,5;2\r-3;0,125\r".encode("cp1252"),
        "Temperatur °C\tHöhe\r\n0,5\t-1,25\r\n1234,5\t2\r\n-3\t0,125\r\n".encode("utf-16"),
        "sep=;\nSite 7, May;;\nRate;100\n\n;a;b\n;m/s;%\n;0,5;-1,25\n;;\n;1\u00a0234,5;2\n;-3;0,125\n;;",
        'a,b\n"0,5","-1,25"\n"1234,5","2"\n"-3","0,125"\n',
        'a, b,\n0.5, \u22121.25,\n"1,234.5", 2,\n  \n-3, 1.25E-1,\n',
        "# a b\n  0.5   -1.25\n1234.5  2\n# a remark\n-3 .125 \n",
        "0,5 -1,25\n1234,5 2\n-3 0,125\n",
        "a\t\tb\n0.5\t\t-1.25\n1234.5\t\t2\n-3\t\t0.125\n",
        ",0,1\n0,0.5,-1.25\n1,1234.5,2.0\n2,-3.0,0.125\n",
        "Unnamed: 0,a,b\n7,0.5,-1.25\n3,1234.5,2.0\n4,-3.0,0.125\n",
        "1,0.5,-1.25\n2,1234.5,2\n3,-3,0.125\n",
        "Time (s),a,b\n0.1,0.5,-1.25\n0.25,1234.5,2\n0.3,-3,0.125\n",
        'date,400,410,note\n1/2/2024,0.5,-1.25,"two\nlines"\n2/2/2024,1234.5,2\n3/2/2024,-3,0.125,ok\n',
        "2024-01-01 10:00;0,5;-1,25\n2024-01-01 11:00;1234,5;2\n2024-01-01 12:00;-3;0,125\n",
    ],
)
def test_a_table_as_it_is_saved(read, text):
    assert read(text, 2) == X


@pytest.mark.parametrize(
    "text",
    [
        "0.5\n12.25\n-3\n",
        "0.5,12.25,-3\n",
        "PM2.5\n0.5\n12.25\n-3\n",
        "5 min average\n0.5\n12.25\n-3\n",
        "My series\n\nvalue\n0.5\n\n12.25\n-3\n",
        "0,5\n12,25\n-3\n",
        "value\n0,5\n12,25\n-3,0\n",
        ",0\n0,0.5\n1,12.25\n2,-3.0\n",
        "Month,Sales\n1949-01,0.5\n1949-02,12.25\n1949-03,-3\n",
    ],
)
def test_a_series_as_it_is_saved(read, text):
    assert read(text, 1) == SERIES


def test_numbers_that_only_look_like_something_else(read):
    assert read("0,1,2\n0.5,1.5,2.5\n", 3) == [[0.5, 1.5, 2.5]]
    assert read("1,2\n3,4\n5,6\n", 2) == [[1, 2], [3, 4], [5, 6]]
    assert read("a,b\n0,1\n0.5,1.5\n", 2) == [[0, 1], [0.5, 1.5]]
    assert read("t,v\n0,5\n1,7\n2,3\n", 1) == [[5], [7], [3]]
    assert read("id,iq\n0.5,1\n0.1,2\n0.7,4\n", 2) == [[0.5, 1], [0.1, 2], [0.7, 4]]


@pytest.mark.parametrize(
    ("text", "width", "cause", "options", "expected"),
    [
        ("0,5\n1,7\n2,3\n", 1, "line 1: '0,5'.*--decimal", {"decimal": ","}, [[0.5], [1.7], [2.3]]),
        ("0,5\n1,7\n2,3\n", 1, "line 1: '0,5'.*--decimal", {"decimal": "."}, [[5], [7], [3]]),
        ("a;b\n1.234;5\n", 2, "line 2: '1.234' is 1.234 or 1234", {"decimal": ","}, [[1234, 5]]),
        ("0\n0.5\n", 1, "line 1: 0 is a header.*--skip-lines 1", {"skip_lines": 1}, [[0.5]]),
        ("base,1.5\nrun1,2\nrun2,4\n", 1, "base, 1.5 is a header, or", {"skip_lines": 0}, [[1.5], [2], [4]]),
        ("0\n0.5\n", 1, "else --skip-lines 0", {"skip_lines": 0}, [[0], [0.5]]),
        ("Rate,100\n1.5,2\n3,4\n", 2, "line 1, column 1: 'Rate'", {"skip_lines": 1}, [[1.5, 2], [3, 4]]),
        ("a,b,c\n1.5,,3\n4,5,6\n", 2, r"has 3 \('a', 'b', 'c'\)", {"columns": ("C,1",)}, [[3, 1.5], [6, 4]]),
        ("9,1.5,3\n4,5,6\n", 2, "--columns", {"columns": ("2-3",)}, [[1.5, 3], [5, 6]]),
    ],
)
def test_what_has_two_readings_is_refused_until_an_option_settles_it(
    read, text, width, cause, options, expected
):
    with pytest.raises(FileError, match=cause):
        read(text, width)
    assert read(text, width, **options) == expected


@pytest.mark.parametrize(
    ("text", "width", "cause"),
    [
        ("a,b\n1.5,x\n3,4\n5,6\n", 2, "line 2, column 'b': 'x' is no number"),
        ("1.5,2.5.1\n3,4\n5,6\n", 2, "line 1, column 2: '2.5.1'"),
        ("1.5%\n3\n5\n", 1, "line 1, column 1: '1.5%'"),
        ("NaN,NaN\n3,4.5\n5,6\n", 2, "line 1, column 1: 'NaN' has no value"),
        ("day,a\n2024-01-01,\n2024-01-02,1.5\n", 1, "line 2, column 'a': the cell has no value"),
        ('a\n1.5\n""\n2.5\n', 1, "line 3, column 'a': the cell has no value"),
        ("1.5\n1e999\n", 1, "line 2"),
        ("1.5;2\n3,5;4\n", 2, "line 2, column 1: '3,5' is no number where the decimal mark is '.'"),
        ("1.5,2\n1,234.5,4\n5,6\n", 2, "line 2: '4' is in column 3"),
        ("t,a\n2024-01,1.5\n2024-02,2\nTotal,3.5\n", 1, "line 4: 'Total'"),
        ("step,a\n1,5%\n2,6%\n3,7%\n", 1, "'step' is an index; line 4 has '7%' in column 'a'"),
        ("step,a\n1,0.5\n2,0.1\n3,0.7\n", 2, "'step' is an index"),
        (",a\n0,0.5\n1,0.1\n", 2, "it has 1"),
        ("day,a,b\n1,0.5,1\n1,0.1,2\n2,0.7,4\n", 2, "it has 3"),
        ('a,b\n1.5,2,"open\n3,4\n5,6\n', 2, "line 2: a quote is never closed"),
        ("1.5,2,\n3,4,\na,b,c\n5,6,7\n8,9,1\n2,3,4\n", 3, "line 1, column 3"),
        ("about 1.5\n2\n3\n", 1, "line 1, column 1: 'about 1.5'"),
        *(
            (f"{above}{cell}\n2.5\n3.5\n", 1, f"{cell!r} is no number.*--skip-lines")
            for cell in ("O.5", "missing", "1.5 mbar", "12 volts", "\u2014", "<NA>")
            for above in ("", "value\n")
        ),
        ("", 1, "no numbers"),
        (b"1.5\n2.5\0\n", 1, "not npy, npz, WAV or text"),
        (b"PK\x05\x06" + bytes(18), 1, "spreadsheet as CSV"),
    ],
)
def test_a_faulty_table_is_named_by_line_and_value(read, text, width, cause):
    with pytest.raises(FileError, match=cause):
        read(text, width)


@pytest.mark.slow
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data())
def test_any_mix_of_habits_gives_the_same_numbers(read, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    width, mark = draw(1, 2, 5), draw(".", ",")
    x = np.random.default_rng(draw(*range(9))).standard_normal((draw(3, 8), width)) * draw(1e-7, 1, 1e4)
    x[-1, 0] = -0.5  # unlike 1,5, this cannot be two integers
    label, header = draw(None, str, "2024-01-0{}".format), draw(None, "a b")
    rows = [[label(t + 1)] if label else [] for t in range(len(x))]
    rows = [
        row + [repr(v).replace(".", mark) for v in step] for row, step in zip(rows, x.tolist(), strict=True)
    ]
    rows[1:1] = draw([], [[]], [["", ""]])
    rows[:0] = draw([], [["Run 7"], []]) + ([["date"] * bool(label) + [header] * width] if header else [])
    margin, text = draw([], [""]), io.StringIO()
    options = {"delimiter": draw(*",;\t"), "quoting": draw(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)}
    csv.writer(text, lineterminator=draw("\n", "\r\n"), **options).writerows(
        row and margin + row for row in rows
    )
    assert read(text.getvalue().encode(draw("utf-8", "utf-8-sig")), width) == x.tolist()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text('012,,;.\n\n" \t-ea#', max_size=30), st.integers(1, 3))
def test_any_text_gives_numbers_or_our_error(read, text, width):
    with contextlib.suppress(FileError):
        x = np.array(read(text, width))
        assert x.shape[1] == width and np.isfinite(x).all()


def riff(kind, channels, size, samples, extra=b"", length=None):
    format = struct.pack("<HHIIHH", kind, channels, 8000, 0, channels * size, 8 * size) + extra
    chunks = b"LIST\3\0\0\0odd\0fmt " + struct.pack("<I", len(format)) + format
    return b"RIFF\0\0\0\0WAVE" + chunks + b"data" + struct.pack("<I", length or len(samples)) + samples


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_integer_sound_runs_from_minus_one_to_one(read, size):
    full = 2 ** (8 * size - 1)
    values = [-full, full // 2, 0, -1]
    samples = b"".join((v + 128 * (size == 1)).to_bytes(size, "little", signed=size > 1) for v in values)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((2, size, 8000, 0, "NONE", ""))
        sound.writeframes(samples)
    expected = [[-1, 0.5], [0, -1 / full]]
    assert read(file.getvalue(), 2) == expected
    assert read(riff(0xFFFE, 2, size, samples, struct.pack("<HHIH14x", 22, 8 * size, 3, 1)), 2) == expected
    assert read(riff(1, 2, size, samples, length=2**32 - 1), 1, columns=("2",)) == [[0.5], [-1 / full]]


@pytest.mark.parametrize("size", [4, 8])
def test_float_sound(read, size):
    assert read(riff(3, 2, size, np.array(X, f"<f{size}").tobytes()), 2) == X


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (riff(1, 2, 2, bytes(8)), "give 2. Pick channels with --columns"),
        (riff(7, 1, 1, bytes(8)), "compressed"),
        (riff(1, 0, 2, bytes(8)), "unknown kind"),
        (riff(1, 1, 2, bytes(8))[:-2], "truncated"),
        (riff(1, 1, 2, bytes(8))[:-16], "no data chunk"),
        (b"RIFF\0\0\0\0AVI ", "no ordinary WAV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_sound_is_refused(read, content, cause):
    with pytest.raises(FileError, match=cause):
        read(content, 1)
