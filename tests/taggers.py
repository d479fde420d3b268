"""A small tagger, and sentences drawn for it."""

import numpy as np

TAGGER = """
size n
domain Tag
data word[n]: text from 1
var tag[n]: Tag from 2
sparse weight emit[-1..1, text, Tag]
weight next[Tag, Tag]
factor for i, o: emit[o, word[i+o], tag[i]]
factor for i: next[tag[i], tag[i+1]]
"""
_WORDS = {
    "B-NP": ["the", "a", "dogs", "run"],
    "I-NP": ["dog", "run", "dogs", "#"],
    "B-VP": ["run", "saw"],
    "O": [".", "a"],
}
_NEXT = {"B-NP": ["I-NP", "I-NP", "B-VP"], "I-NP": ["I-NP", "B-VP", "O"], "B-VP": ["B-NP", "O"], "O": ["B-NP", "B-VP"]}


def sentences(count, seed=0, longest=6):
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        tags = ["B-NP"]
        for _ in range(random.integers(longest)):
            tags.append(str(random.choice(_NEXT[tags[-1]])))
        found.append({"word": [str(random.choice(_WORDS[tag])) for tag in tags], "tag": tags})
    return found


def write_conll(path, examples):
    blocks = ("".join(f"{word} {tag}\n" for word, tag in zip(e["word"], e["tag"], strict=True)) for e in examples)
    path.write_text("\n".join(blocks))
    return path
