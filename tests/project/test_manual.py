"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
from itertools import chain

import pytest
from places import ROOT, SHARED

import fgc
from fgc.base import limits
from fgc.cli import main
from fgc.cli.arguments import _OWN_FLAGS
from fgc.runtime.core import options
from fgc.runtime.learning import options as fitting
from fgc.runtime.learning.posterior import options as drawing
from fgc.runtime.predictive.options import COMMAND_READERS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/**/README.md"))]
STUDIES = ROOT / "docs/case-studies.md"
PUBLIC = ["studies/endive.csv", "studies/carcinoma.csv", "data/bif/asia.bif.gz"]
PUBLIC += ["data/conll2000/train.txt.gz", "data/conll2000/test.txt.gz"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def files(page):
    """The blocks that have a file's name above them."""
    return dict(re.findall(r"^`([\w.]+)`:\n```\w+\n(.*?)^```", page.read_text(), re.S | re.M))


def pages_with(*languages):
    chosen = [page for page in PAGES if page != STUDIES and any(blocks(page, language) for language in languages)]
    return pytest.mark.parametrize("page", chosen, ids=[page.name for page in chosen])


@pages_with("python", "console")
def test_code_runs_from_the_root_of_a_clone(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for name, text in files(page).items():
        (tmp_path / name).write_text(text)
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    for call, shown in re.findall(r"^(.*\.log_likelihood)  # (-[\d.]+)$", "".join(blocks(page, "python")), re.M):
        assert eval(call, names) == pytest.approx(float(shown), abs=1e-3)
    for command in re.findall(r"^\$ fgc (.*)", "".join(blocks(page, "console")), re.M):
        assert main(shlex.split(command, comments=True)) == 0


@pytest.mark.filterwarnings("ignore:the comparison is in doubt. for 3,")
def test_the_case_studies_print_what_the_page_shows(tmp_path, monkeypatch, capsys):
    """Those whose files are absent are left out."""
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    for file in (SHARED / name for name in PUBLIC):
        (tmp_path / file.name).symlink_to(file)
    monkeypatch.chdir(tmp_path)
    names, absent = {}, [link.name for link in tmp_path.iterdir() if not link.exists()]
    for code, shown in zip(blocks(STUDIES, "python"), blocks(STUDIES, "text"), strict=True):
        if not any(name in code for name in absent):
            exec(code, names)
            assert capsys.readouterr().out == shown
    assert len(list(tmp_path.glob("*.png"))) >= 3


@pages_with("fg")
@pytest.mark.filterwarnings("ignore::fgc.ModelWarning")
def test_models_compile(page):
    assert all(fgc.compile(block).code() for block in blocks(page, "fg") if block not in files(page).values())


def test_every_statement_option_and_flag_has_a_line_that_runs():
    """But for those that need a cluster."""
    code = "".join(block for page in PAGES for kind in ("python", "console", "fg") for block in blocks(page, kind))
    words = re.findall(r"^\w+\.2: /(\w+)", (ROOT / "grammar/fg.lark").read_text(), re.M)
    assert "group" in words and [word for word in words if not re.search(rf"\b{word}\b", code)] == []
    tables = [options.READERS, fitting.READERS, drawing.READERS, _OWN_FLAGS, *COMMAND_READERS.values()]
    flags = re.findall(r'"--([a-z-]+)"', (ROOT / "api/cli/arguments.py").read_text())
    names = {name.replace("-", "_") for name in chain(flags, *tables)} - {"client", "scheduler", "workers"}
    names -= {"version", "clear", "output"}  # the last is `-o`
    assert [name for name in sorted(names) if not re.search(rf"\b{name} ?=|--{name.replace('_', '-')}\b", code)] == []


def test_links_lead_to_headings():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
            for title in re.findall(r"^#+ (.*)", page.read_text(), re.M)
        }

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text())]
    assert [(page.name, to) for page, file, to in links if to not in anchors(page.parent / (file or page.name))] == []


def test_links_lead_to_files():
    links = [(page, target) for page in PAGES for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())]
    assert [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []
    assert {page for page in PAGES if page.parent.name == "docs"} <= {
        (page.parent / target).resolve() for page, target in links
    }


def test_every_limit_is_stated():
    page = (ROOT / "docs/limits.md").read_text()
    assert [name for name, value in vars(limits).items() if name.isupper() and f"{value:,}" not in page] == []
