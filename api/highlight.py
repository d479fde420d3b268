"""Syntax highlighting of .fg for Pygments, which finds this lexer by its entry point."""

# mypy: disable-error-code="no-untyped-call"

from pygments.lexer import RegexLexer, bygroups, default, include, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from fgc.compiler.checker.names import ARGUMENTS
from fgc.compiler.checker.operators import FUNCTIONS, REDUCTIONS
from fgc.grammar.parse import STATEMENTS

_NAME = r"[^\W\d](?:\w|[^\x00-\x7f\s])*"
_TYPES = ("bool", "int", "real", "text", "bag")


class FgLexer(RegexLexer):
    """Follows lines and brackets as the parser does, since a statement's word is special only where it starts one."""

    name = "fg"
    aliases = ("fg", "fgc")
    filenames = ("*.fg",)
    mimetypes = ("text/x-fg",)

    tokens = {  # noqa: RUF012
        "root": [
            (r"\s+", Whitespace),
            (rf"(def)([ \t]+)({_NAME})", bygroups(Keyword, Whitespace, Name.Function), "line"),
            (r"(query)([ \t]+)(\w+)", bygroups(Keyword, Whitespace, Keyword), "line"),
            (r"group[ \t]+by\b|(?:(?:sparse|symmetric|covariance|simplex|ordered)[ \t]+)+weight\b", Keyword, "line"),
            (words(STATEMENTS, suffix=r"\b(?![ \t]*\()"), Keyword, "line"),
            default("line"),
        ],
        "line": [(r"\n", Whitespace, "#pop"), (r"\}", Punctuation), include("values")],
        "brackets": [
            (r"\n", Whitespace),
            (r"(\))([ \t]*)(\{)", bygroups(Punctuation, Whitespace, Punctuation), "#pop:2"),  # a def's statements
            (r"[)\]}]", Punctuation, "#pop"),
            include("values"),
        ],
        "values": [
            (r"[^\S\n]+", Whitespace),
            (r"#.*", Comment.Single),
            (r"\"(?:[^\"\\\n]|\\.)*\"|'(?:[^'\\\n]|\\.)*'", String),
            (r"[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?", Number),
            (words(("true", "false", "inf"), suffix=r"\b"), Keyword.Constant),
            (words(("and", "or", "not", "implies", "in"), suffix=r"\b"), Operator.Word),
            (words(("for", "if", "else", "from", "with"), suffix=r"\b"), Keyword),
            (words((*FUNCTIONS, *REDUCTIONS, *ARGUMENTS), suffix=r"(?=\()"), Name.Builtin),
            (words(_TYPES, suffix=r"\b(?![\[(])"), Keyword.Type),
            (_NAME, Name),
            (r"\.\.|\*\*|//|[=!<>]=|[-+*/%<>=~]", Operator),
            (r"[(\[{]", Punctuation, "brackets"),
            (r"[,:]", Punctuation),
        ],
    }
