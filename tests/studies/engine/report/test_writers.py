import csv
import io
import re
from html.parser import HTMLParser

import numpy as np
from markdown_it import MarkdownIt

from studies.engine.report.content import Figure, Page, Panel, Section, Series, Table
from studies.engine.report.figures import draw
from studies.engine.report.page import write_page
from studies.engine.report.tables import as_csv, as_latex, as_markdown
from studies.engine.report.words import gain_sentence, with_interval
from studies.engine.storage.folder import Folder

AWKWARD = [
    "<script>alert(1)</script>",
    "<img src=x onerror=alert(1)>",
    r"$\nosuch{$ 5% & a_b",
    "_lead_ *it* `x` a|b ~~c~~ &amp;",
    "[a](b.html) ![i](c.png)",
    "{{ 7 * 7 }} größe",
]
SCORE = {"mean": 0.5, "low": -0.25, "high": 0.75}


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def page_of(text):
    panel = Panel(series=[Series([1, 2], [0, 0], label=text)], x_label=text, y_names=[text])
    section = Section(text, text, [Figure("figure", [panel])], [Table("table", [text], [[text]])], text, text)
    return Page(title=text, subtitle=text, verdict=[text, text], notes=[text], sections=[section])


def test_text_stays_text_on_the_page_in_its_figures_and_in_the_verdict(tmp_path):
    folder = Folder(tmp_path)
    for text in AWKWARD:
        write_page(page_of(text), folder)
        html = folder.report.read_text()
        assert not Parsed(html).tags & {"script", "img"}
        assert Parsed(html[html.index("<svg") : html.index("</svg>")]).text.count(text) == 3
        assert Parsed(html).text.count(text) == 16
        assert (folder.exports / "figure.pdf").read_bytes().startswith(b"%PDF")
        verdict = Parsed(MarkdownIt().render(folder.verdict.read_text()))
        assert verdict.tags == {"p", "strong", "ul", "li", "code"}
        assert verdict.text.count(text) == 4


def test_a_pdf_embeds_its_font_as_journals_require():
    pdf = draw(page_of("rate").sections[0].figures[0], ["pdf"])["pdf"]
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_text_stays_text_in_a_markdown_table():
    table = Table("t", ["name"], [[text] for text in AWKWARD])
    parsed = Parsed(MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(table)))
    assert parsed.tags == {"table", "thead", "tbody", "tr", "th", "td"}
    assert [line for line in parsed.text.splitlines() if line] == ["name", *AWKWARD]


def test_csv_disarms_formulas_and_keeps_numbers_as_numbers():
    rows = [["=1+1", SCORE], [" @x", None], ['a,"b"\nc', {**SCORE, "low": np.nan}], [-1.5, 3]]
    assert list(csv.reader(io.StringIO(as_csv(Table("t", ["+name", "gain"], rows))))) == [
        ["'+name", "gain", "gain low", "gain high"],
        ["'=1+1", "0.5", "-0.25", "0.75"],
        ["' @x", "", "", ""],
        ['a,"b"\nc', "0.5", "", "0.75"],
        ["-1.5", "3", "", ""],
    ]


def test_latex_escapes_every_special_character():
    latex = as_latex(Table("t", ["a_b", "score"], [["[x] \\input{y} 5% & #1 $~^\n", SCORE]]))
    assert r"a\_b & score \\" in latex
    assert r"{[}x{]} \textbackslash{}input\{y\} 5\% \& \#1 \$\textasciitilde{}\textasciicircum{}  & 0.500 (" in latex
    assert re.search(r"\\begin\{tabular\}\{lr\}", latex)


def test_exports_of_an_earlier_page_do_not_linger(tmp_path):
    folder = Folder(tmp_path)
    write_page(page_of("x"), folder)
    write_page(page_of("x"), folder, pdf=False)
    assert sorted(path.name for path in folder.exports.iterdir()) == ["table.csv", "table.tex"]


def test_a_gain_is_worded_by_its_interval():
    def said(mean, low, high):
        return gain_sentence({"mean": mean, "low": low, "high": high}, "it", "auroc")

    assert said(0.012, 0.003, 0.021) == "Clear gain: +1.2 points over it, 95% interval 0.3 to 2.1."
    assert said(0.012, 0.0002, 0.021).endswith("0.02 to 2.10.")
    assert said(0.012, -0.003, 0.021).startswith("No clear gain")
    assert said(-0.012, -0.021, -0.003).startswith("Clear loss")
    assert "too few" in said(0.3, np.nan, np.nan)


def test_an_error_in_a_small_unit_keeps_its_digits():
    assert with_interval({"mean": 0.00012, "low": 0.0001, "high": 0.00014}) == "0.00012 (0.0001 to 0.00014)"
    assert with_interval({"mean": 0.0012, "low": -0.01, "high": 0.014}) == "0.001 (-0.010 to 0.014)"
