"""Tables as people save them give the clean file's values, or a message with the file, row, column and cause."""

import numpy as np
import pytest
from schemas import CHUNKING, CORA, MONTH, RAIN, SKY, TAG, TAGGER, WEATHER, cells, contents, data, refusal, schema, var

from fgc.base.errors import OptionError
from fgc.compiler.schema import BOOL, Axis
from fgc.runtime.data import read

CLEAN = "temp,town,wet,sky\n1.5,Åre,true,sun\n-2.25,New York,false,fog\n"
VALUES = {
    "temp": [[1.5], [-2.25]],
    "town": [["Åre"], ["New York"]],
    "wet": [[True], [False]],
    "sky": [["sun"], ["fog"]],
}
ORDINARY = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-2.25", '"-2,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "quotes and tabs": "".join('"' + line.replace(",", '"\t"') + '"\n' for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "spaces and quotes": CLEAN.replace(",New York,", ', "New York" ,'),
    "title": "Weather, as of May\n\n" + CLEAN,
    "padded title": "town,,,\nExported by,Kim,,\n,,,\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "letter case": CLEAN.replace("temp,town,wet,sky", "TEMP,Town,Wet,SKY"),
    "TRUE": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "yes": CLEAN.replace("true", "yes").replace("false", "No"),
    "1.0": CLEAN.replace("true", "1.0").replace("false", "0"),
    "no final newline": CLEAN.rstrip(),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in the header": CLEAN.replace("\n", ",\n", 1),
    "an index and unused columns": ",x,x,temp,town,wet,sky\n0,a,b,1.5,Åre,1,sun\n1,c,d,-2.25,New York,0,fog\n",
    "minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "exponents": CLEAN.replace("1.5", "+15E-1"),
}


@pytest.mark.parametrize("name", ["a.csv", "A.TSV", "a.csv.gz"])
@pytest.mark.parametrize("form", ORDINARY)
def test_ordinary_files_read_as_the_clean_one(save, form, name):
    assert contents(WEATHER, read(WEATHER, save(name, ORDINARY[form]))) == VALUES


FAULTS = {
    "": "a.csv: is empty",
    " \n\n": "a.csv: is empty",
    '""\n': "a.csv: has only empty cells",
    "temp,town\n": "a.csv: holds no examples",
    CLEAN.replace("wet", "sky"): "a.csv: has 2 columns named `sky`\n   = they are columns 3, 4; rename or remove all",
    CLEAN + "1,a,true\n": "a.csv, row 4: has 3 cells, but the header has 4",
    CLEAN + "1,a,true,sun,5\n": "a.csv, row 4: has 5 cells, but the header has 4",
    CLEAN.replace("1.5", "NaN"): "a.csv, row 2, column temp: the data `temp` is NaN\n   = data may be missing only",
    CLEAN.replace("1.5", ""): "a.csv, row 2, column temp: the data `temp` is missing",
    CLEAN.replace("-2.25", "1_0"): "a.csv, row 3, column temp: `1_0` is not a number, as `temp` must be",
    "Title\n\n" + CLEAN.replace("fog", "fogg"): "a.csv, row 5, column sky: `fogg` is not a label of `Sky`, as given "
    "for `sky`\n   = did you mean `fog`?",
    CLEAN.replace("fog", "1"): "a.csv, row 3, column sky: `1` is not a label of `Sky`",
    CLEAN.replace("true", "2"): "a.csv, row 2, column wet: `2` is not a label of `bool`",
    CLEAN.replace("Åre", '"Å\nre"').replace("fog", "x"): "a.csv, row 4, column sky: `x` is not",
    CLEAN.replace("Åre", '"Åre'): "a.csv, row 2: has a quote that is not closed",
    CLEAN.replace("Åre", '"Åre').replace("New York", '"New York"'): "a.csv, row 2: has a quote that is not closed",
    "temp;town\n35.000;a\n7;b\n": "a.csv, row 2, column temp: the point in `35.000` may mark either decimals or",
    "town,temp\na,1.5\nb,2\nTotal,3.5\n": "a.csv, row 4: is a row of totals",
    'temp\ttown\n1\t"a\tb"\n': "a.csv, row 2: has 3 cells, but the header has 2\n   = between tabs, a cell cannot",
    CLEAN.replace("temp", "temps"): "a.csv: the data `temp` is not given\n   = did you mean `temps`?",
    "a,b\n1,2\n": "a.csv: holds none of the model's names (temp, town, wet, sky)\n   = it holds `a`, `b`",
    CLEAN.replace("1.5", '"1,500"').replace("-2.25", "2"): "a.csv, row 2, column temp: the comma in `1,500` may mark",
    CLEAN.replace(",", ";").replace("1.5", "1,5"): "a.csv, row 3, column temp: `-2.25` has a point, where `1,5` has",
}


@pytest.mark.parametrize("content", FAULTS)
def test_each_fault_has_its_own_message(save, content):
    assert refusal(read, WEATHER, save("a.csv", content)).startswith(FAULTS[content])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_never_guessed(save, encoding):
    save("a.csv", CLEAN.encode(encoding))
    message = refusal(read, WEATHER, "a.csv")
    assert "is not UTF-8 text" in message and "`encoding` option" in message
    assert contents(WEATHER, read(WEATHER, "a.csv", encoding=encoding)) == VALUES
    for unknown in ["klingon", "hex"]:
        assert "unknown encoding" in refusal(read, WEATHER, "a.csv", encoding=unknown, kind=OptionError)


def test_paths_that_hold_no_table(save):
    assert refusal(read, WEATHER, "a.csv") == "a.csv: cannot be read: No such file or directory"
    assert refusal(read, WEATHER, "*.csv") == "*.csv: no file matches this pattern"
    assert refusal(read, WEATHER, save("in/a.docx", "x")).startswith("in/a.docx: is not in a known format")
    assert refusal(read, WEATHER, "in").startswith("in: is a folder")
    assert read(WEATHER, save("a[1].csv", CLEAN)).count == 2


def test_missing_cells_and_sets(save):
    save("a.csv", "id,sky,tag,odd\n1,,,NA\n2,NA,NA,a|b\n3,?,?,a|NA\n4,rain | sun|rain,b|a,?\n5,fog|fog,|,\n")
    odd = Axis("Odd", labels=("NA", "a|b", "a"))
    model = schema(var("sky", [], SKY), var("tag", [], TAG), var("odd", [], odd))
    assert contents(model, read(model, "a.csv", grow=True)) == {
        "sky": [[None], [None], [None], [{"sun", "rain"}], ["fog"]],
        "tag": [[None], ["NA"], ["?"], ["b|a"], ["|"]],
        "odd": [["NA"], ["a|b"], [{"a", "NA"}], [None], [None]],
    }


@pytest.mark.parametrize("labels", [(1, 2), (2, 1), (0, 1), (1, 0)])
def test_a_label_is_never_a_position(save, labels):
    model = schema(var("y", [], Axis("D", labels=labels)))
    for source in [save("a.csv", "y\n1\n"), save("a.json", '{"y": 1}'), {"y": np.ones(99)}, {"y": "1"}]:
        assert set(read(model, source).columns["y"].values) == {labels.index(1)}


def test_patterns_fill_the_last_axis_in_numeric_order(save):
    days = [10, 2, 1, *range(3, 10), *range(11, 29)]
    save(
        "a.csv",
        f"month,daylight,{','.join(f'Day{d}' for d in days)}\n12,x,{','.join(str(int(d == 10)) for d in days)}\n",
    )
    assert contents(RAIN, read(RAIN, "a.csv")) == {"month": [[12]], "rain": [[d == 9 for d in range(28)]]}
    assert "`rain` has length 2, where 28 is expected" in refusal(read, RAIN, save("b.csv", "month,day1,day2\n1,0,0\n"))
    assert "row 2, column day2: `x`" in refusal(
        read, schema(var("r", "n", BOOL, "day*")), save("c.csv", "day1,day2\n0,x\n")
    )
    model = schema(data("x", "nd", "real", "x*"), group_by="g")
    batch = read(model, save("d.csv", "g,x1,x0\na,2,1\na,4,3\nb,6,5\n"))
    assert cells(model, batch, "x") == [[1, 2, 3, 4], [5, 6]]


def test_groups_follow_the_rows_and_are_never_sorted(save):
    model = schema(data("word", "n", "text"), data("month", [], MONTH), var("tag", "n", TAG), group_by="s")
    text = "s,month,word,tag\nb,1,NA,X\nb,1,1.80,\na,2,#,Y\nb,3,,X\n"
    batch = read(model, save("a.csv", text), grow=True)
    assert contents(model, batch) == {
        "word": [["NA", "1.80"], ["#"], [""]],
        "month": [[1], [2], [3]],
        "tag": [["X", None], ["Y"], ["X"]],
    }
    assert batch.place(1) == "a.csv, row 4"
    assert "row 3, column month: `month` changes" in refusal(read, model, save("b.csv", text.replace("1,1.80", "5,x")))
    assert "row 4, column s: the cell to group by is empty" in refusal(
        read, model, save("b.csv", text.replace("a,2", ",2"))
    )
    assert "has no column `s` to group" in refusal(read, model, save("b.csv", text.replace("s,", "t,")))


def test_letter_case_tells_names_apart_when_the_model_does(save):
    model = schema(data("J", [], "real"), var("j", [], 3))
    assert contents(model, read(model, save("a.csv", "j,J\n1,2\n"))) == {"J": [[2]], "j": [[1]]}
    assert contents(model, read(model, save("a.csv", "J\n2\n"))) == {"J": [[2]]}


def test_one_column(save):
    model = schema(data("x", "n", "real"))
    assert cells(model, read(model, save("a.csv", "x\n1,5\n2,25\n3\n4,5\n")), "x") == [[1.5, 2.25, 3, 4.5]]
    assert cells(model, read(model, save("a.csv", "x\n")), "x") == [[]]


def test_columns_by_number_need_a_header(save):
    batch = read(CHUNKING, save("a.tsv", 'token\tp\tlabel\nword\tNN\tB\n"\tQ\tO\npos\tNN\tB\n"\tQ\tO\n'), grow=True)
    assert cells(CHUNKING, batch, "word") == [["word", '"', "pos", '"']]
    assert "has no header: column 3 begins with `B`" in refusal(read, CHUNKING, save("a.csv", "a,X,B\nb,X,B\n"))


CONLL = '-DOCSTART- -X- O\n\n# # O\n" " B\nNA  NNP\tI\n\n \n1.80 CD B\n10\u00a0000 CD I'


@pytest.mark.parametrize("text", [CONLL, CONLL + "\n\n\n", "\ufeff" + CONLL.replace("\n", " \r\n")])
def test_conll_tokens_stay_what_they_are(save, text):
    batch = read(CHUNKING, save("a.txt", text), grow=True)
    assert cells(CHUNKING, batch, "word") == [["#", '"', "NA"], ["1.80", "10\u00a0000"]]
    assert cells(CHUNKING, batch, "chunk") == [["O", "B", "I"], ["B", "I"]]
    assert batch.domains == {"Tag": ("B", "I", "O")} and batch.place(1) == "a.txt, row 8"


def test_conll_faults(save):
    assert refusal(read, CHUNKING, save("a.conll", "a X\nb X O\nc X O\n")) == (
        "a.conll, row 1: has 2 cells, but the other rows have 3"
    )
    assert "chunk" not in read(CHUNKING, save("a.conll", "a X\nb X\n")).columns
    assert "`pos` is not given\n   = it is read from column `2`" in refusal(read, CHUNKING, save("a.conll", "a\n"))
    assert "text from 1" in refusal(read, TAGGER, save("a.conll", "a X\n"))
    assert refusal(read, CHUNKING, save("a.conll", "-DOCSTART- a b\n")) == "a.conll: holds no examples"


CONLLU = """# text = del 10 000
1-2\tdel\t_\t_\t_\t_\t_\t_\t_\t_
1\t_\t_\tADP\t_\tA=1|B=2\t2\t_\t_\t_
1.1\tx\t_\t_\t_\t_\t_\t_\t_\t_
2\t10 000\t_\t_\t_\t_\t0\t_\t_\t_

# text = #
1\t#\t_\tSYM|X\t_\tA=1\t0\t_\t_\t_
"""


def test_conllu(save):
    feats = Axis("Feats", open="Feats")
    model = schema(
        data("form", "n", "text"), var("tag", "n", TAG, 4), var("feats", "n", feats), data("head", "n", "int")
    )
    assert contents(model, read(model, save("a.conllu", CONLLU), grow=True)) == {
        "form": [["_", "10 000"], ["#"]],
        "tag": [["ADP", None], ["SYM|X"]],
        "feats": [["A=1|B=2", "_"], ["A=1"]],
        "head": [[2, 0], [0]],
    }
    assert "row 8: has 9 cells, but CoNLL-U has 10" in refusal(read, model, save("a.conllu", CONLLU[:-3]))


def test_a_graph_from_tables_of_nodes_and_edges(save):
    save("nodes.csv", "node,label,words\np7,3,a b:2.5 c:d http://x:80:-1e1\n2,,\n0,6,a\n")
    batch = read(CORA, ["nodes.csv", save("edges.csv", "node,u,v\ne1,0,p7\ne2,2,0\n")])
    assert contents(CORA, batch) == {
        "words": [[[("a", 1), ("b", 2.5), ("c:d", 1), ("http://x:80", -10)], [], [("a", 1)]]],
        "u": [[2, 1]],
        "v": [[0, 2]],
        "label": [[3, None, 6]],
    }
    assert [batch.words[code] for code in batch.names["n"].values] == ["p7", "2", "0"]
    assert read(CORA, ["nodes.csv", save("edges.csv", "u,v\n")]).sizes_of(0) == {"n": 3, "m": 0}
    assert refusal(read, CORA, ["nodes.csv", save("edges.csv", "u,v\n0,2\n1,0\n")]).startswith(
        "edges.csv, row 3, column u: `u` refers to `1`, but no position of `n` has that name"
    )
    assert refusal(read, CORA, [save("a.csv", "node,words\na,x\nb,x\na,x\n"), "edges.csv"]) == (
        "a.csv, row 4, column node: `a` names two positions of `n`"
    )
    assert refusal(read, CORA, [save("a.csv", "words\nx\nx\n"), "edges.csv"]).startswith(
        "edges.csv, row 2, column v: `2` is outside `n`, as given for `v`\n   = `n` runs from 0 to 1"
    )


def test_names_belong_to_their_own_example(save):
    model = schema(var("head", "n", "n"), group_by="s", n="id")
    text = "s,id,head\n1,a,b\n1,b,a|b\n2,b,a\n2,c,\n2,a,b\n"
    assert cells(model, read(model, save("a.csv", text)), "head") == [[1, {0, 1}], [2, None, 0]]
    assert "row 2, column head: `head` refers to `c`" in refusal(read, model, save("a.csv", text.replace("a,b", "a,c")))
