"""The Pygments lexer, and the TextMate grammar against it."""

import json
import re

import pytest
from places import ROOT
from programs import program
from pygments.token import Comment, Error, Keyword, Name, Number, Operator, String

from fgc.grammar.parse import RESERVED, STATEMENTS
from fgc.highlight import FgLexer

TRICKY = """\
data size: real from "a # b"  # a comment
var map, mäp2, हिन्दी, iffy: bool
domain Word = {
    factor, data,
    'it\\'s'
}
sparse symmetric weight count[text, 1..3, 1..3] = 1.5e-3
def pair(x) { factor: x }
def pairs(x) {
    require for i if i > 0: x[i] implies true
}
group by "word"
factor: count(map for i in 0..1) - inf
query map with seed = 1
"""
TEXTS = [
    TRICKY,
    *(path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("[se]*/*.fg"))),
    *(program(seed, global_factors=True, weights=True, text=True).text for seed in range(5)),
]
SCOPES = {
    "keyword.other.fg": Keyword,
    "keyword.control.fg": Keyword,
    "keyword.operator.word.fg": Operator.Word,
    "keyword.operator.fg": Operator,
    "constant.language.fg": Keyword.Constant,
    "constant.numeric.fg": Number,
    "entity.name.function.fg": Name.Function,
    "support.function.fg": Name.Builtin,
    "support.type.fg": Keyword.Type,
    "string.quoted.fg": String,
    "comment.line.number-sign.fg": Comment.Single,
}


def coloured(text):
    return [(kind, word) for kind, word in FgLexer().get_tokens(text) if kind in SCOPES.values()]


def coloured_by_textmate(text):
    """As an editor does it: line by line, the earliest match wins, and the end of an open rule wins a tie."""
    grammar = json.loads((ROOT / "editors" / "fg.tmLanguage.json").read_text())

    def rules(parent):
        for rule in parent["patterns"]:
            yield from rules(grammar["repository"][rule["include"][1:]]) if "include" in rule else [rule]

    opened = [grammar]
    for line in text.splitlines():
        at = 0
        while True:
            tried = [(opened[-1]["end"], None)] if "end" in opened[-1] else []
            tried += [(rule.get("match") or rule["begin"], rule) for rule in rules(opened[-1])]
            found = [(match, rule) for pattern, rule in tried if (match := re.compile(pattern).search(line, at))]
            if not found:
                break
            match, rule = min(found, key=lambda pair: pair[0].start())
            at = match.end()
            if rule is None:
                opened.pop()
            elif "begin" in rule:
                opened.append(rule)
            else:
                groups = {"0": rule} if "name" in rule else rule.get("captures", {})
                yield from ((SCOPES[scope["name"]], match[int(group)]) for group, scope in groups.items())


def test_a_statements_word_is_special_only_where_it_starts_one():
    assert [word for kind, word in coloured(TRICKY) if kind is Keyword] == [
        *("data", "from", "var", "domain", "sparse symmetric weight", "def", "factor", "def", "require", "for", "if"),
        *("group by", "factor", "for", "query", "map", "with"),
    ]


def test_literals_and_functions():
    tokens = coloured(TRICKY)
    assert [word for kind, word in tokens if kind is String] == ['"a # b"', "'it\\'s'", '"word"']
    assert [word for kind, word in tokens if kind is Number][:5] == ["1", "3", "1", "3", "1.5e-3"]
    assert [word for kind, word in tokens if kind is Name.Builtin] == ["count"]


def test_every_word_of_the_grammar_is_coloured():
    assert all(coloured(word) for word in STATEMENTS)
    assert all(coloured(f"factor: x {word}")[-1][1] == word for word in RESERVED)


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_both_highlighters_agree(text):
    assert not [word for kind, word in FgLexer().get_tokens(text) if kind is Error]
    assert list(coloured_by_textmate(text)) == coloured(text)


def test_broken_text_is_kept_whole():
    text = 'factor: ) "open ( $\n]] var\n'
    assert "".join(word for _, word in FgLexer().get_tokens(text)) == text
