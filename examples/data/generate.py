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


if __name__ == "__main__":
    for write in (seattle, karate, sentences, images, signals):
        write()
