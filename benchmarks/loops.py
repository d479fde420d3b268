"""Small queries in a plain Python loop, where the cost of a call is all that counts. It needs pyagrum and CRFsuite."""

import gzip
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np
from crf import POS, TEST, WORD, features, sentences
from harness import MODELS, best, one_core, public, row, run

import fgc

ROWS = 200
GAZETTEER = "const listed[text]: bool = {}\nweight name[Chunk]\nfactor for i: listed[word[i]] * name[chunk[i]]"


def network(name, target):
    """Each row observes a fifth of the variables, chosen afresh, and asks for the marginal of one more."""
    import pyagrum

    path, draw = public(f"bif/{name}.bif.gz"), random.Random(0)
    model = fgc.load(path)
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, f"{name}.bif")
        plain.write_bytes(gzip.decompress(path.read_bytes()))
        net = pyagrum.loadBN(str(plain))
    engine, cases, rows = pyagrum.LazyPropagation(net), model.given().sample(ROWS, seed=0), []
    engine.setNumberOfThreads(1)
    for number in range(ROWS):
        asked, *seen = draw.sample(sorted(cases), 1 + max(2, len(cases) // 5))
        rows.append((asked, {variable: str(cases[variable][number]) for variable in seen}))

    def theirs():
        found = []
        for asked, evidence in rows:
            engine.setEvidence(evidence)
            found.append(engine.posterior(asked).toarray())
        return found

    def ours():
        return [model.given(evidence).marginals(asked)[asked] for asked, evidence in rows]

    np.testing.assert_allclose(np.concatenate(ours()), np.concatenate(theirs()), atol=2e-6)
    with one_core():
        mine, peer = (seconds / ROWS for seconds in best(ours, theirs))
    note = f"{mine * 1e6:.0f} us against {peer * 1e6:.0f}"
    row(f"{name}: one marginal for each row of evidence, over pyAgrum", peer / mine, target, note)


def networks():
    for name, target in [("asia", 1), ("alarm", 4), ("hepar2", 10)]:
        network(name, target)


def tagging():
    """Both sides are fitted briefly to one half of the test file, and tag sentences of the other, one at a time."""
    import pycrfsuite

    corpus = sentences(public(TEST))
    known, new = corpus[: len(corpus) // 2], corpus[-ROWS:]
    columns = [{"word": [t[WORD] for t in s], "pos": [t[POS] for t in s], "chunk": [t[2] for t in s]} for s in corpus]
    with warnings.catch_warnings(action="ignore"):
        model = fgc.load(MODELS / "chunking.fg").fit(columns[: len(known)], iterations=10)
    trainer, tagger = pycrfsuite.Trainer(params={"max_iterations": 10}, verbose=False), pycrfsuite.Tagger()
    for sentence in known:
        trainer.append(features(sentence), [token[2] for token in sentence])
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(f"{folder}/model")
        tagger.open(f"{folder}/model")
    examples = [{"word": each["word"], "pos": each["pos"]} for each in columns[-ROWS:]]
    tuples, arrays = ([{name: kind(v) for name, v in each.items()} for each in examples] for kind in (tuple, np.array))
    spellings = {
        "predict of one sentence, features included, over CRFsuite": lambda: list(map(model.predict, examples)),
        "  from tuples": lambda: list(map(model.predict, tuples)),
        "  from arrays": lambda: list(map(model.predict, arrays)),
        "  in a list, with its target": lambda: [model.predict([each], "chunk") for each in examples],
        "  by `given` and `map`": lambda: [model.given(each).map("chunk") for each in examples],
    }
    with one_core():
        *ours, peer = best(*spellings.values(), lambda: [tagger.tag(features(each)) for each in new])
    for work, mine in zip(spellings, ours, strict=True):
        row(work, peer / mine, 3, f"{mine / ROWS * 1e6:.0f} us against {peer / ROWS * 1e6:.0f}")

    names = {f"name {k}" for k in range(99_000)} | {t[WORD] for s in known for t in s if t[POS] == "NNP"}
    text = (MODELS / "chunking.fg").read_text() + GAZETTEER
    with warnings.catch_warnings(action="ignore"):
        listing = fgc.compile(text, consts={"listed": names}).fit(columns[: len(known)], iterations=10)
    with one_core():
        plain, more = best(lambda: list(map(model.predict, examples)), lambda: list(map(listing.predict, examples)))
    row("the same with a gazetteer of 100,000, in times without", more / plain, 1.1, at_most=True)


if __name__ == "__main__":
    run(networks, tagging)
