"""Programs with a few slips of the hand in them."""

import random
import re

TOKEN = re.compile(r'"[^"\n]*"|\w+(?:\.\d+)?|\*\*|//|\.\.|[=!<>]=|\S|\n')
KINDS = [
    ["+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "and", "or", "implies", "in", ",", ".."],
    ["0", "1", "2", "-1", "0.5", "inf", "-inf", "true", "false", '"1"', '""', "1e308", "4611686018427387904", "n", "i"],
    ["sum", "count", "all", "any", "min", "max", "alldiff", "abs", "exp", "log", "sqrt", "lower", "prefix", "shape"],
    ["alldiff", "count", "spanning_tree", "projective_tree", "bracketing"],
    ["bool", "int", "real", "text", "bag", "2", "1..2", "{1, a}", "n", "0"],
    ["domain", "size", "const", "data", "var", "weight", "sparse weight", "factor", "require", "query", "observe"],
]
STRAYS = [*"()[]{}:=#\"'\n\\\0é", "for", "if", "else", "not", "from", "with", "def", "import"]


def mutated(text, seed):
    """Most changes swap a token for one of its kind, so that the result often gets past the parser."""
    rng = random.Random(seed)
    for _ in range(rng.choice([1, 1, 2, 3])):
        tokens = list(TOKEN.finditer(text))
        # Later tokens are favoured: a slip in an early declaration hides all that follows it.
        token, lines = tokens[int(len(tokens) * rng.random() ** 0.5)], text.split("\n")
        alike = [kind for kind in KINDS if token[0] in kind]
        if token[0][-1].isalnum():
            alike += [KINDS[1], [other[0] for other in tokens if other[0][-1].isalnum()]]
        change = rng.random()
        if change < 0.08:
            lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))) * rng.randint(0, 1))
            text = "\n".join(lines)
        else:
            new = rng.choice(rng.choice(alike) if alike and change < 0.9 else ["", token[0] * 2, *STRAYS])
            text = f"{text[: token.start()]} {new} {text[token.end() :]}"
    return text
