"""A damaged program runs or gets an `fgc.Error`; and the manual's programs are whole."""

import contextlib
import re

import pytest
from mutations import mutated
from places import ROOT
from programs import program

import fgc

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("ignore::fgc.ModelWarning")]

MANUAL = [
    pytest.param(block, id=f"{page} {number}")
    for page in ("language", "stdlib")
    for number, block in enumerate(re.findall(r"```fg\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S))
]


@pytest.mark.filterwarnings("error::fgc.ModelWarning")
@pytest.mark.parametrize("text", MANUAL)
def test_a_program_in_the_manual_compiles(text):
    compile(fgc.compile(text).code(), "<emitted>", "exec")


@pytest.mark.parametrize("text", MANUAL)
def test_mutations_of_the_manual(text):
    for seed in range(40):
        with contextlib.suppress(fgc.Error):
            fgc.compile(mutated(text, seed)).code()


@pytest.mark.parametrize("seed", range(16))
def test_mutations_of_random_programs(seed):
    made = program(seed, global_factors=seed & 1, hard=seed & 2, weights=seed & 4, text=seed & 8, assignments=60)
    for mutation in range(30):
        with contextlib.suppress(fgc.Error):
            model = fgc.compile(mutated(made.text, mutation), made.consts)
            model.given(made.data, made.evidence).log_z(method="exact", memory="20MB")
