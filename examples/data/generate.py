"""Writes the generated files in this folder, and those taken from the `vega_datasets` and `networkx` packages."""

import csv
import json
from pathlib import Path

import networkx as nx
import numpy as np
import vega_datasets
from PIL import Image

HERE = Path(__file__).parent
rng = np.random.default_rng(0)


def table(name, header, rows):
    with (HERE / name).open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def seattle():
    days = vega_datasets.data.seattle_weather()
    days["rain"] = (days.precipitation > 0).astype(int)
    months = days.groupby([days.date.dt.year, days.date.dt.month])
    rows = [[*when, month.date.iloc[0].weekday(), *month.rain[:28]] for when, month in months]
    table("seattle_rain.csv", ["year", "month", "weekday", *(f"day{d}" for d in range(1, 29))], rows)
    days["month"], days["day"] = days.date.dt.month, days.date.dt.day
    columns = ["month", "day", "temp_max", "temp_min", "wind", "rain"]
    table("seattle_2015.csv", columns, days[days.date.dt.year == 2015][columns].itertuples(index=False))


def karate():
    club = nx.karate_club_graph()
    known = {0: "instructor", 33: "president"}
    table("karate_members.csv", ["member", "side"], [[member, known.get(member, "")] for member in club])
    table("karate_ties.csv", ["u", "v", "strength"], club.edges(data="weight"))


def sentences():
    things = {
        "CITY": ["Oslo", "Lima", "New York", "San Jose", "Cape Town", "Hanoi", "Buenos Aires", "Accra", "La Paz"],
        "DAY": ["Monday", "Friday", "next Sunday", "tomorrow", "last Tuesday", "Saturday night", "Thursday"],
    }
    frames = [
        "flights to CITY on DAY",
        "Is it raining in CITY ?",
        "we leave CITY for CITY DAY",
        "DAY was cold in CITY",
        "Book a train from CITY",
    ]
    for name, count, unseen in (("travel_train.conll", 60, 2), ("travel_test.conll", 15, 0)):
        lines = []
        for frame in rng.choice(frames, count):
            for word in frame.split():
                phrase = rng.choice(things[word][unseen:]).split() if word in things else []
                lines += [f"{part} {'I' if at else 'B'}-{word}" for at, part in enumerate(phrase)] or [f"{word} O"]
            lines.append("")
        (HERE / name).write_text("\n".join(lines))


def images():
    rows, columns = np.mgrid[:48, :64]
    ring, bar = abs(np.hypot(rows - 24, columns - 22) - 13) < 5, (abs(rows - 24) < 17) & (abs(columns - 52) < 5)
    Image.fromarray(ring | bar).save(HERE / "shapes_clean.png")
    Image.fromarray((ring | bar) ^ (rng.random(ring.shape) < 0.15)).save(HERE / "shapes_noisy.png")
    colours = np.array([[70, 110, 180], [220, 190, 70], [190, 70, 60]])[ring + 2 * bar]
    noisy = colours + rng.normal(0, 60, colours.shape)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(HERE / "shapes_colour.png")


def signals():
    states = np.cumsum(rng.random(40) < 0.12) % 2
    readings = (2 * states - 1 + rng.normal(0, 1.5, (24, 40))).round(1)
    (HERE / "sensors.json").write_text(json.dumps({"reading": readings.tolist()}) + "\n")


def pairs():
    for name, count in (("aligned_train.jsonl", 50), ("aligned_test.jsonl", 10)):
        lines = []
        for _ in range(count):
            a, b, used, matched = rng.integers(4, size=rng.integers(18, 24)).tolist(), [], [], []
            for letter in a:
                deleted = rng.random() < (0.5 if matched and not matched[-1] else 0.04)
                if not deleted and rng.random() < 0.04:
                    b += rng.integers(4, size=rng.geometric(0.5)).tolist()
                if not deleted:
                    b.append((letter + rng.choice(4, p=[0.82, 0.02, 0.14, 0.02])) % 4)
                used.append(len(b))
                matched.append(int(not deleted))
            a, b = (["ACGT"[letter] for letter in each] for each in (a, b))
            lines.append(json.dumps({"a": a, "b": b, "used": used, "matched": matched}, separators=(",", ":")))
        (HERE / name).write_text("\n".join(lines) + "\n")


def trees():
    """A phrase with `with` belongs to the verb if it names a tool, and to the object if it names a part."""
    animals, tools, parts = ["cat", "dog", "fox", "hen", "crow"], ["telescope", "torch"], ["tail", "collar"]

    def phrase(words, nouns, *first):
        """Adds it, with the head of its noun left open, and returns that noun."""
        own = [*first, (rng.choice(["the", "a"]), "DET")]
        own += [(word, "ADJ") for word in rng.choice(["old", "red", "small"], rng.integers(3) // 2)]
        noun = len(words) + len(own) + 1
        words += [*([*each, noun] for each in own), [rng.choice(nouns), "NOUN", None]]
        return words[-1]

    for name, count in (("trees_train.conllu", 40), ("trees_test.conllu", 10)):
        lines = []
        for _ in range(count):
            subject = phrase(words := [], animals)
            words.append([rng.choice(["sees", "finds", "follows"]), "VERB", 0])
            subject[2] = verb = len(words)
            phrase(words, animals)[2] = verb
            for nouns, head in ((parts, len(words)), (tools, verb)):
                if rng.random() < 0.5:
                    phrase(words, nouns, ("with", "ADP"))[2] = head
            lines += [f"{i}\t{form}\t_\t{tag}\t_\t_\t{head}\t_\t_\t_" for i, (form, tag, head) in enumerate(words, 1)]
            lines.append("")
        (HERE / name).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    for write in (seattle, karate, sentences, images, signals, pairs, trees):
        write()
